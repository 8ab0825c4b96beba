// The latest refusals.

import { element } from "../dom.js";
import { ago, number, visible } from "../format.js";
import { scopeOf } from "./fleet.js";
import { card, empty, tag } from "./layout.js";
import { clientLink, clientText, counterLink, ruleLink, upstreamLink } from "./links.js";

/** @import {Refusal} from "../api.js" */
/** @import {Context} from "../route.js" */

/**
 * @param {Context} context
 * @param {Refusal[]} refusals
 * @param {string} title
 */
export function refusalsCard(context, refusals, title = "Latest refusals") {
  const rows = refusals.map((refusal) => row(context, refusal));
  return card({ id: "refusals", title, scope: scopeOf(context).label }, rows.length ? element("ol", "rows", ...rows) : empty("None lately."));
}

/**
 * @param {Context} context
 * @param {Refusal} refusal
 */
function row({ status, rules }, { time, count, gateway, rule, upstream, shadow, reason, request, ip, user, account, id, key }) {
  const callers = Object.entries({ account, user, ip }).flatMap(([field, value]) => (value ? [clientLink(field, value)] : []));
  const isNamed = [account, user, ip, `ip:${ip}`, "global"].includes(key);
  const counter = id && !isNamed && counterLink(rules.get(rule ?? "")?.key ?? [], key, id);
  const times = count > 1 ? `${number(count)} times, ` : "";
  return element(
    "li",
    { class: "refusal", "data-key": JSON.stringify([gateway, rule, shadow, upstream, id, ip, user, account]) },
    element("div", "callers", counter, ...callers),
    element("span", "faint when", times + ago(time, status.time) + (status.store.redis ? ` at ${visible(gateway)}` : "")),
    element("div", "why", rule && ruleLink(rule), upstream && upstreamLink(upstream), shadow && tag("shadow", "shadow"), element("span", "", visible(reason))),
    element("span", "faint request", clientText(request)),
  );
}
