// Polls the gateway, and keeps the page's health, alerts and sign-in up to date.

import * as api from "./api.js";
import { showTraffic } from "./chart.js";
import { byId, element, fill, number, setText } from "./dom.js";
import { offerRules } from "./lookup.js";
import { showRules } from "./rules.js";
import { showTalkers } from "./talkers.js";

const POLL_MS = 2000;

const board = byId("board", HTMLElement);
const signIn = byId("sign-in", HTMLFormElement);
const token = byId("token", HTMLInputElement);

/**
 * Rules are fetched again after a reload, and after an interruption, which may have been a restart.
 * @type {{reloads: number, rules: api.Rule[]} | null}
 */
let known = null;

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  api.useToken(token.value.trim());
  token.value = "";
  signIn.hidden = true;
  poll();
});

poll();

async function poll() {
  try {
    await refresh();
  } catch (error) {
    known = null;
    if (error instanceof api.Refusal && error.status === 401) return askForToken();
    const title = error instanceof api.Refusal ? "The API is closed." : "The gateway does not answer.";
    board.classList.add("stale");
    fill("health", [pill(false, "Not live")]);
    fill("alerts", [alarm(title, api.reason(error))]);
  }
  setTimeout(poll, POLL_MS);
}

async function refresh() {
  const status = await api.status();
  if (known?.reloads !== status.reloads) {
    known = { reloads: status.reloads, rules: (await api.rules()).rules };
    offerRules(known.rules);
  }
  board.hidden = false;
  board.classList.remove("stale");
  setText("version", `${status.version} on ${location.host}`);
  setText("connections", number(status.connections));
  setText("queued", number(status.queued));
  showHealth(status, known.rules.length);
  showTraffic(status.timeline);
  showRules(known.rules, status.decisions);
  // A ranking reads from Redis, which a tab that nobody looks at need not cause.
  if (!document.hidden) await showTalkers();
}

function askForToken() {
  board.hidden = true;
  signIn.hidden = false;
  fill("health", []);
  fill("alerts", []);
  setText("sign-in-note", api.hasToken() ? "That token was not accepted." : "It is kept until this tab closes.");
  token.focus();
}

/**
 * @param {api.Status} status
 * @param {number} rules
 */
function showHealth({ ready, store, reload_error }, rules) {
  const counted = (/** @type {number} */ count, /** @type {string} */ noun) =>
    `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
  const healthy = store.redis ? `Redis up, ${counted(store.gateways, "gateway")}` : "Counting in memory";
  const storePill = pill(store.up, store.up ? healthy : "Redis down");
  storePill.title = [store.redis, store.error && `Last error: ${store.error}`].filter(Boolean).join("\n");
  fill("health", [
    pill(ready, ready ? "Serving" : "Stopping"),
    storePill,
    pill(!reload_error, reload_error ? "Reload failed" : `${counted(rules, "rule")} live`),
  ]);

  const alerts = [];
  if (!store.up) alerts.push(alarm(`${store.redis} is unavailable, so on_failure applies.`, store.error ?? ""));
  if (reload_error) alerts.push(alarm("The last reload failed, so the rules before it are still live.", reload_error));
  fill("alerts", alerts);
  document.title = alerts.length ? "(!) Penstock" : "Penstock";
}

/**
 * @param {boolean} good
 * @param {string} text
 */
function pill(good, text) {
  return element("li", good ? "good" : "bad", text);
}

/**
 * @param {string} title
 * @param {string} detail
 */
function alarm(title, detail) {
  return element("div", "", element("strong", "", title), element("pre", "", detail));
}
