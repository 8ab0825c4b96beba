// One client's usage under one rule, and the button that resets it.

import * as api from "./api.js";
import { bar, byId, duration, element, number, visible } from "./dom.js";
import { allowance } from "./rules.js";

const form = byId("lookup", HTMLFormElement);
const ruleChoice = byId("lookup-rule", HTMLSelectElement);
const tierChoice = byId("lookup-tier", HTMLSelectElement);
const keys = byId("lookup-keys", HTMLElement);
const id = byId("lookup-id", HTMLInputElement);
const result = byId("usage", HTMLElement);

/** @type {api.Rule[]} */
let limits = [];

const chosenRule = () => limits.find((rule) => rule.name === ruleChoice.value);
const keyInputs = () => [...keys.querySelectorAll("input")];
const keyedOn = (/** @type {string} */ field) => (/** @type {api.Rule} */ rule) => String(rule.key) === field;

ruleChoice.addEventListener("change", showFields);
// The result and its reset button must never describe another client than the form does.
form.addEventListener("input", () => result.replaceChildren());
form.addEventListener("submit", (event) => {
  event.preventDefault();
  lookUp();
});

/** @param {api.Rule[]} rules */
export function offerRules(rules) {
  const chosen = ruleChoice.value;
  limits = rules.filter((rule) => rule.key);
  ruleChoice.replaceChildren(...limits.map(({ name }) => new Option(name, name, false, name === chosen)));
  showFields();
}

/** @param {string} field */
export const canLookUp = (field) => limits.some(keyedOn(field));

/**
 * Keeps the chosen rule if it counts by `field`.
 * @param {string} field
 * @param {string} key
 */
export function lookUpKey(field, key) {
  const fitting = limits.filter(keyedOn(field));
  ruleChoice.value = (fitting.find((rule) => rule === chosenRule()) ?? fitting[0])?.name ?? "";
  showFields();
  id.value = "";
  for (const input of keyInputs()) input.value = key;
  byId("look-up", HTMLButtonElement).focus();
  lookUp();
}

function showFields() {
  const rule = chosenRule();
  const typed = new Map(keyInputs().map((input) => [input.name, input.value]));
  const fields = (rule?.key ?? []).filter((field) => field !== "global").map((name) => {
    const settings = { name, value: typed.get(name) ?? "", autocomplete: "off", spellcheck: false, size: 16 };
    return element("label", "", name, Object.assign(element("input", ""), settings));
  });
  keys.replaceChildren(...fields);

  const tiers = (rule?.overrides ?? []).flatMap((tier, index) => {
    const limit = allowance(tier);
    return limit && limit !== "unlimited" ? [new Option(limit, String(index))] : [];
  });
  tierChoice.replaceChildren(new Option(allowance(rule ?? {}), ""), ...tiers);
  byId("lookup-tier-label", HTMLElement).hidden = tiers.length === 0;
}

function lookUp() {
  const query = new URLSearchParams({ rule: ruleChoice.value });
  if (tierChoice.value) query.set("override", tierChoice.value);
  if (id.value.trim()) query.set("id", id.value.trim());
  else for (const input of keyInputs()) query.append("key", input.value.trim());
  return show(query, false);
}

/**
 * @param {URLSearchParams} query
 * @param {boolean} resetFirst
 */
async function show(query, resetFirst) {
  try {
    if (resetFirst) await api.reset(query);
    const { used, limit, remaining, reset, banned_for } = await api.usage(query);
    const client = visible(query.get("id") ?? (query.getAll("key").join(" ") || "Everyone"));
    const notes = [
      resetFirst && "Just reset",
      banned_for && `Banned for ${duration(banned_for)}`,
      `${number(remaining)} remaining`,
      reset && `whole again in ${duration(reset)}`,
    ];
    const summary = element(
      "div",
      "",
      element("strong", "", `${client}: ${number(used)} of ${number(limit)} used`),
      bar(banned_for ? 1 : used / limit, remaining ? "passed" : "refused"),
      element("span", "faint", notes.filter(Boolean).join(" · ")),
    );
    const button = Object.assign(element("button", "bad", "Reset this client"), { id: "reset" });
    button.addEventListener("click", () => show(query, true));
    result.replaceChildren(summary, button);
    if (resetFirst) button.focus();
  } catch (error) {
    result.replaceChildren(api.reason(error));
  }
}
