// The search box. What is typed may be an API key, so it travels in a body and is kept only in memory.

import * as api from "./api.js";
import { byId, element } from "./dom.js";
import { fieldName } from "./format.js";
import { clientAddress, clientText } from "./parts/links.js";
import { refresh } from "./route.js";

const MOST_REMEMBERED = 100;

const form = byId("search", HTMLFormElement);
const input = byId("search-text", HTMLInputElement);
const results = byId("search-results", HTMLElement);

/**
 * What was typed to find a client, by the address of its page. A key tells more than its fingerprint does.
 * @type {Map<string, {field: string, text: string}>}
 */
const typed = new Map();
/** Numbers the searches, so that a slow one never overtakes a later one. */
let latest = 0;

form.addEventListener("submit", (event) => {
  event.preventDefault();
  search(input.value.trim());
});
form.addEventListener("keydown", ({ key }) => key === "Escape" && dismiss());
input.addEventListener("input", dismiss);
addEventListener("hashchange", () => {
  // What matched nothing may be a mistyped key.
  if (results.hasChildNodes()) input.value = "";
  results.replaceChildren();
});
addEventListener("pointerdown", ({ target }) => target instanceof Node && !form.contains(target) && dismiss());
addEventListener("keydown", (event) => {
  const isTyping = document.activeElement?.matches("input, textarea, select, dialog *");
  if (event.key !== "/" || isTyping || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  input.focus();
  input.select();
});

/** @param {boolean} isEnabled */
export function enableSearch(isEnabled) {
  form.hidden = !isEnabled;
}

/**
 * The question that tells the most about the client that is shown as `value`.
 * @param {string} field
 * @param {string} value
 */
export const questionFor = (field, value) => typed.get(clientAddress(field, value)) ?? { field, text: value };

function dismiss() {
  latest++;
  results.replaceChildren();
}

/** @param {string} text */
async function search(text) {
  const turn = ++latest;
  if (!text) return say("Type an address, a user, an account, an API key, or a fingerprint or ID from the log.", ANONYMOUS);
  try {
    const { clients } = await api.search({ text });
    if (turn !== latest) return;
    for (const client of clients) remember(client, text);
    const [first, second] = clients;
    if (!first) say("No client matches that.", text.startsWith("sha256:") ? UNSEEN_FINGERPRINT : UNSEEN);
    else if (second) results.replaceChildren(element("strong", "", "That names several clients."), ...clients.map(choice));
    else open(first);
  } catch (error) {
    if (turn === latest) say("The search failed.", api.reason(error));
  }
}

const ANONYMOUS = "A caller that sends no key is found by its address.";
const UNSEEN =
  "Type the whole value, in its own letter case. If this is an API key, it is unknown, expired or revoked. " +
  "Search for the caller's address to see its refusals.";
const UNSEEN_FINGERPRINT =
  "A fingerprint can't be turned back into its secret, so it finds only clients that were busy or refused lately. " +
  "Search for the secret itself, or for the ID in the access log.";

/**
 * @param {api.Client} client
 * @param {string} text
 */
function remember({ field, value, read_as }, text) {
  const page = clientAddress(field, value);
  typed.delete(page);
  typed.set(page, { field: read_as.field, text: read_as.prefix + text });
  for (const oldest of [...typed.keys()].slice(0, -MOST_REMEMBERED)) typed.delete(oldest);
}

/** @param {api.Client} client */
function open({ field, value }) {
  input.value = "";
  dismiss();
  if (location.hash === clientAddress(field, value)) refresh();
  else location.hash = clientAddress(field, value);
}

/** @param {api.Client} client */
function choice(client) {
  const { field, value } = client;
  const kind = element("span", "faint", fieldName(field));
  return element("a", { href: clientAddress(field, value), onclick: () => open(client) }, clientText(value), kind);
}

/**
 * @param {string} title
 * @param {string} detail
 */
const say = (title, detail) => results.replaceChildren(element("strong", "", title), element("p", "faint", detail));
