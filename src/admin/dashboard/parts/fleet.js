// What several views say about the gateways.

import { listed } from "../format.js";
import { choices } from "./layout.js";

/** @import {Fleet, Gateway, Rule, Status} from "../api.js" */
/** @import {Context} from "../route.js" */

const MOST_NAMED = 5;
const WITHOUT_REDIS = new Map([
  ["local", "passes a client only within its own share of the limit"],
  ["allow", "refuses nobody"],
  ["deny", "answers 503"],
]);

/**
 * Gateways on one host have the same name.
 * @param {Gateway} gateway
 * @param {Fleet} fleet
 */
export const nameOf = ({ name, id }, { gateways }) => (gateways.some((other) => other.name === name && other.id !== id) ? `${name} (${id.slice(0, 4)})` : name);

/**
 * Those that differ from the most. In a tie, those that differ from this gateway.
 * @param {Gateway[]} gateways
 * @param {string} id this gateway's
 * @param {(gateway: Gateway) => string | null} trait
 */
export function oddOnes(gateways, id, trait) {
  const weight = (/** @type {Gateway} */ one) => gateways.filter((other) => trait(other) === trait(one)).length + (one.id === id ? 0.5 : 0);
  const [usual] = gateways.toSorted((a, b) => weight(b) - weight(a));
  return gateways.filter((gateway) => usual && trait(gateway) !== trait(usual));
}

/**
 * @param {Fleet} fleet
 * @param {string} id
 */
export const runningOtherRules = ({ gateways }, id) => oddOnes(gateways, id, (gateway) => gateway.rules_digest);

/**
 * @param {Status["store"]} store
 * @param {Map<string, Rule>} rules
 */
export function whileRedisIsDown(store, rules) {
  const shared = [...rules.values()].filter(({ action, shadow, scope }) => action === "limit" && !shadow && !scope);
  const sentences = [...WITHOUT_REDIS].flatMap(([choice, effect]) => {
    const names = shared.filter(({ on_failure = store.on_failure }) => on_failure === choice).map(({ name }) => name);
    const some = listed(names.length > MOST_NAMED ? [...names.slice(0, MOST_NAMED), "more"] : names);
    return names.length ? [`Under ${names.length === shared.length ? "every limit" : some}, this gateway ${effect}.`] : [];
  });
  return sentences.join(" ");
}

/**
 * Whose traffic and refusals a view shows: the fleet's, unless the reader has chosen this gateway's.
 * @param {Context} context
 */
export function scopeOf({ params, status: { store, fleet } }) {
  const isLocal = params.scope === "gateway";
  const wide = fleet.partial ? "this gateway only, since Redis is down" : "all gateways";
  return {
    query: { scope: isLocal ? "gateway" : "fleet" },
    label: isLocal || !store.redis ? "this gateway" : wide,
    choices: store.redis && choices("Whose traffic", "scope", { "": "All gateways", gateway: "This gateway" }, isLocal ? "gateway" : ""),
  };
}
