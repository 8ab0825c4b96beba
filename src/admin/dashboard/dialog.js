// Every change asks first, and then says what it did.

import * as api from "./api.js";
import { byId, element, submitted } from "./dom.js";
import { refresh } from "./route.js";

/** @import {Child} from "./dom.js" */

const OUTCOME_MS = 10_000;

const dialog = byId("question", HTMLDialogElement);
const outcome = byId("outcome", HTMLElement);
let outcomeTimer = 0;

addEventListener("hashchange", () => dialog.close());
// The form may hold a secret.
dialog.addEventListener("close", () => dialog.open || dialog.replaceChildren());

/** Why nothing was done, in words for the person who asked. */
export class Objection extends Error {}

/**
 * @param {string} text
 * @param {HTMLElement} control
 * @param {string} [advice] said in place of the gateway's words, if that does not take the value
 */
export function labelled(text, control, advice) {
  if (advice) control.dataset.advice = advice;
  return element("label", "", text, control);
}

/**
 * @param {string} name
 * @param {Record<string, string>} options texts by value
 * @param {string} chosen
 */
export function selection(name, options, chosen) {
  return element("select", { name }, ...Object.entries(options).map(([value, text]) => new Option(text, value, value === chosen, value === chosen)));
}

/** @param {string} label */
export const reasonField = (label) => labelled(label, element("input", { name: "reason", maxlength: 500 }));

export const expiryField = () =>
  labelled("Expires (optional)", element("input", { name: "expires", placeholder: "30d, or 2030-01-31" }), "Write a length of time such as 30d, or a date to come such as 2030-01-31.");

/**
 * @param {{title: string, detail: string, verb: string, tone: string}} question
 * @param {Child[]} fields
 * @param {(read: (name: string) => string) => Promise<string | {said: string, secret: string}>} act makes the change, and tells what it did
 */
export function ask({ title, detail, verb, tone }, fields, act) {
  const fault = element("p", { class: "fault", role: "alert" });
  const cancel = element("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const confirm = element("button", { id: "confirm", class: tone }, verb);
  const onsubmit = async (/** @type {Event} */ event) => {
    const read = submitted(event);
    if (confirm.ariaDisabled) return;
    confirm.ariaDisabled = "true";
    try {
      const done = await act(read);
      if (dialog.contains(confirm)) dialog.close();
      if (typeof done === "string") report(done);
      else reveal(done);
      refresh();
    } catch (error) {
      fault.textContent = plainly(error);
      if (!dialog.contains(confirm)) report(`${verb} failed. ${fault.textContent}`);
    }
    confirm.ariaDisabled = null;
  };
  open(title, detail, onsubmit, [...fields, fault, element("div", "buttons", cancel, confirm)]);
}

/**
 * @param {string} title
 * @param {string} detail
 * @param {(event: Event) => void} onsubmit
 * @param {Child[]} content
 */
function open(title, detail, onsubmit, content) {
  const heading = [element("h2", { id: "question-title" }, title), element("p", "", detail)];
  dialog.replaceChildren(element("form", { class: "fields", autocomplete: "off", onsubmit }, ...heading, ...content));
  if (!dialog.open) dialog.showModal();
}

/** @param {{said: string, secret: string}} done */
function reveal({ said, secret }) {
  const text = element("textarea", { id: "secret", readonly: true, rows: 2, spellcheck: "false" }, secret);
  const finish = (/** @type {Event} */ event) => (submitted(event), dialog.close());
  const done = element("div", "buttons", element("button", { id: "confirm", class: "primary" }, "I have copied it"));
  open("Copy this key now", `${said} It is never shown again.`, finish, [labelled("Key", text), done]);
  text.select();
}

/**
 * The gateway's errors name the fields of its API, and this form has its own words for them.
 * @param {unknown} error
 */
function plainly(error) {
  if (error instanceof Objection) return error.message;
  if (!(error instanceof api.Problem)) return "The gateway gave no answer, so this may or may not have been done.";
  const [, name] = /^(\w+) (?:must be|is missing|has no use)/.exec(error.message) ?? [];
  const advice = dialog.querySelector(`[name="${name}"]`)?.getAttribute("data-advice");
  return advice ?? error.message.replace("Send it again with the same id.", "Try again. Nothing is added twice.");
}

/** @param {string} text */
function report(text) {
  outcome.textContent = text;
  clearTimeout(outcomeTimer);
  outcomeTimer = setTimeout(() => outcome.replaceChildren(), OUTCOME_MS);
}

/**
 * For what is to be ended, and may have ended by itself or at another's hand.
 * @param {Promise<unknown>} ending
 * @param {string} what
 */
export async function unlessGone(ending, what) {
  try {
    await ending;
  } catch (error) {
    throw error instanceof api.Problem && error.status === 404 ? new Objection(`${what} is gone already.`) : error;
  }
}
