// What is at the top of every view: how the gateways fare, and what is wrong with any of them.

import * as api from "./api.js";
import { byId, element } from "./dom.js";
import { clock, counted, listed, visible } from "./format.js";
import { nameOf, runningOtherRules, whileRedisIsDown } from "./parts/fleet.js";
import { notice } from "./parts/layout.js";
import { patch } from "./patch.js";
import { address } from "./route.js";

const pills = byId("health", HTMLElement);
const alerts = byId("alerts", HTMLElement);
const footer = byId("gateway", HTMLElement);
const signOut = byId("sign-out", HTMLElement);

let lastHeard = 0;

/**
 * @param {api.Status} status
 * @param {Map<string, api.Rule>} rules
 */
export function showHealth(status, rules) {
  const { id, fleet, ready, store, reload_error, version, may_change } = status;
  const name = fleet.gateways.find((gateway) => gateway.id === id)?.name ?? "";
  const counting = store.redis ? `Redis, ${counted(store.up ? fleet.gateways.length + fleet.silent : store.gateways, "gateway")}` : "Counting in memory";
  lastHeard = Date.now();
  patch(pills, [
    !ready && pill("bad", "Stopping"),
    store.up ? pill("good", counting) : pill("bad", "Redis down"),
    reload_error ? pill("bad", "Reload failed") : pill("good", `${counted(rules.size, "rule")} live`),
    !may_change && pill("neutral", "Read only"),
  ]);
  patch(alerts, [...faults(status, rules), ...faultsElsewhere(status)]);
  signOut.hidden = !api.hasToken();
  patch(footer, [`Penstock ${version}. This gateway is ${visible(name)}, at ${location.host}.`]);
}

/** @param {unknown} error */
export function showLost(error) {
  const since = lastHeard ? `It last answered at ${clock(lastHeard)}. ` : "";
  patch(pills, [pill("bad", "Not live")]);
  patch(alerts, [
    error instanceof api.Problem
      ? notice("bad", "The gateway turned this page away.", error.message)
      : notice("bad", "The gateway does not answer.", `${since}Its numbers are hidden until it is back.`),
  ]);
}

export function clearHealth() {
  for (const part of [pills, alerts, footer]) patch(part, []);
}

/**
 * @param {api.Status} status
 * @param {Map<string, api.Rule>} rules
 */
function faults({ store, database_error, reload_error, accounts_error, lookup_error, catalogue_error, usage, awaiting_restart, stranded_credits }, rules) {
  const waiting = counted(usage?.kafka?.unsent_files ?? 0, "file");
  return [
    !store.up && fault(`${store.redis} is unavailable. ${whileRedisIsDown(store, rules)}`, store.error),
    database_error && fault("The database is unavailable. Requests go on, but accounts, credits, bans and overrides can't be changed.", database_error),
    reload_error && fault("The last reload failed, so the rules and settings before it are still live.", reload_error),
    accounts_error && fault("The accounts file was not loaded, so the accounts before it are still live.", accounts_error),
    lookup_error && fault("The look-up service has failed, so callers whose keys are not cached get 503.", lookup_error),
    catalogue_error && fault("The catalogue of prices was not loaded, so any prices before it are still live.", catalogue_error),
    usage?.folder_error && fault("Usage records can't be written.", usage.folder_error),
    usage?.kafka?.error && fault(`Kafka is behind. Usage records wait on this gateway, in ${waiting}.`, usage.kafka.error),
    stranded_credits.length > 0 && fault("Some clients can't spend their credits.", stranded_credits.join("\n")),
    awaiting_restart.length > 0 &&
      notice("warning", "A restart is needed.", `It will apply the change to ${awaiting_restart.join(", ")}.`),
  ];
}

/** @param {api.Status} status */
function faultsElsewhere({ id, fleet }) {
  const others = fleet.gateways.filter((gateway) => gateway.id !== id);
  const about = (/** @type {api.Gateway[]} */ some, /** @type {(names: string) => string} */ say) =>
    some.length > 0 && notice("bad", say(listed(some.map((it) => nameOf(it, fleet)))), element("a", { href: address("gateways") }, "See the gateways"));
  return [
    about(runningOtherRules(fleet, id), (names) => `Other rules are live at ${names}.`),
    about(others.filter((it) => it.last_reload_error), (names) => `The last reload failed at ${names}.`),
    about(others.filter((it) => it.accounts_error), (names) => `The accounts file was not loaded at ${names}.`),
  ];
}

/**
 * @param {string} title
 * @param {string | null} cause
 */
const fault = (title, cause) => notice("bad", title, cause && element("pre", { tabindex: 0 }, cause));

/**
 * @param {string} tone
 * @param {string} text
 */
const pill = (tone, text) => element("li", `dot ${tone}`, text);
