// Links to the pages of clients and rules.

import { element } from "../dom.js";
import { visible } from "../format.js";
import { address } from "../route.js";

/** @param {string} value */
export const clientText = (value) => element("bdi", "value", visible(value));

/**
 * @param {string} field
 * @param {string} value as the gateway shows it, so never a secret
 */
export const clientAddress = (field, value) => address("client", { field, value });

/**
 * @param {string} field
 * @param {string} value
 */
export const clientLink = (field, value) => element("a", { href: clientAddress(field, value) }, clientText(value));

/**
 * A link to the client behind a counter: by its value if one field has all of that, and else by the counter's ID.
 * @param {string[]} fields those of the rule's key
 * @param {string | null | undefined} key
 * @param {string} id
 */
export function counterLink([field, other], key, id) {
  const isOneValue = field && field !== "global" && !other && key && !key.endsWith("…");
  if (!isOneValue) return element("a", { href: clientAddress("id", id) }, clientText(key ?? id));
  // The address stands in for a caller that sends no key.
  return key.startsWith("ip:") ? clientLink("ip", key.slice("ip:".length)) : clientLink(field, key);
}

/** @param {string} name */
export const upstreamLink = (name) => element("a", { class: "rule", href: address("upstream", { name }) }, name);

/** @param {string} name */
export const ruleLink = (name) => element("a", { class: "rule", href: address("rule", { name }) }, name);
