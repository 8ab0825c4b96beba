// The heaviest addresses, users and paths.

import * as api from "./api.js";
import { bar, byId, element, number, setText, visible } from "./dom.js";
import { canLookUp, lookUpKey } from "./lookup.js";

const SHOWN = 50;

const form = byId("talkers-form", HTMLFormElement);
const list = byId("talkers", HTMLOListElement);

form.addEventListener("change", showTalkers);

function chosen() {
  return new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, String(value)]));
}

export async function showTalkers() {
  const query = chosen();
  try {
    const { top, partial } = await api.ranking(new URLSearchParams([...query, ["k", String(SHOWN)]]));
    if (String(query) !== String(chosen())) return;
    const [field, tone] = [query.get("by") ?? "ip", query.has("only") ? "refused" : "passed"];
    const focused = list.contains(document.activeElement) ? document.activeElement?.textContent : null;
    const row = (/** @type {typeof top[number]} */ { key, count }) =>
      element("li", "", label(field, key), number(count), bar(count / (top[0]?.count ?? 1), tone));
    list.replaceChildren(...top.map(row));
    [...list.querySelectorAll("button")].find((key) => key.textContent === focused)?.focus({ preventScroll: true });
    setText("talkers-scope", partial ? "this gateway only: Redis is unavailable" : "all gateways, estimated");
    setText("talkers-note", top.length ? "" : "No such requests in this window.");
  } catch (error) {
    setText("talkers-note", `Not updated: ${api.reason(error)}`);
  }
}

/**
 * A button, if a rule counts by this field and the key is neither redacted nor cut.
 * @param {string} field
 * @param {string} key
 */
function label(field, key) {
  const usable = canLookUp(field) && !key.startsWith("sha256:") && !key.endsWith("…");
  const made = element(usable ? "button" : "span", "key", visible(key));
  made.title = usable ? `Look up ${visible(key)}` : visible(key);
  if (usable) made.addEventListener("click", () => lookUpKey(field, key));
  return made;
}
