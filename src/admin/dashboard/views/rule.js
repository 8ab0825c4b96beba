// One rule: what it says, its traffic, and whom it counts and refuses.

import * as api from "../api.js";
import { element } from "../dom.js";
import { allowance, condition, number, percent } from "../format.js";
import { chart, currentRates, figure } from "../parts/chart.js";
import { scopeOf } from "../parts/fleet.js";
import { card, choices, facts, notice, oneOf, page, tag } from "../parts/layout.js";
import { rankingCard } from "../parts/ranking.js";
import { refusalsCard } from "../parts/refusals.js";
import { totals } from "../parts/rules.js";

const REFUSALS = 8;
/** These have a place of their own. The rule's other fields are listed as it has them. */
const SHOWN_APART = new Set(["name", "file", "line", "action", "shadow", "match", "unless", "key", "limit", "unit", "concurrency", "overrides"]);

/** @param {import("../route.js").Context} context */
export async function ruleView(context) {
  const rule = context.rules.get(context.params.name ?? "");
  if (!rule) return page({ title: "There is no such rule" }, notice("neutral", "It may have been renamed or removed."));
  const [{ name, file, line, shadow, action }, scope] = [rule, scopeOf(context)];
  const [ranking, { refusals }] = await Promise.all([
    action !== "exempt" && topClients(context, rule),
    api.refusals({ ...scope.query, rule: name, only: shadow ? "shadowed" : "limited", k: String(REFUSALS) }),
  ]);
  const source = element("span", { id: "source", class: "value" }, line ? `${file}:${line}` : file);
  return page(
    { title: name, kind: "Rule", about: [shadow && tag("shadow", "shadow"), source], action: scope.choices },
    shadow && notice("neutral", "This rule is in shadow", "It refuses nobody. This page shows whom it would have refused."),
    element("div", "pair", traffic(context.status, rule, scope.label), definition(rule)),
    ranking && element("div", "pair", ranking, refusalsCard(context, refusals, shadow ? "Latest that it would have refused" : undefined)),
  );
}

/**
 * @param {import("../route.js").Context} context
 * @param {api.Rule} rule
 */
function topClients(context, { name, key, shadow }) {
  const refusals = shadow ? "Would have refused" : "Refused";
  // A request that is blocked or lacks its key reaches no counter, and is known only by its address.
  /** @type {Record<string, string>} */
  const views = { ...(key && (shadow ? { refused: refusals, counted: "All" } : { counted: "All", refused: refusals })), addresses: `${refusals}, by address` };
  const chosen = oneOf(views, context.params.show);
  const query = { rule: name, by: chosen === "addresses" ? "ip" : "key", ...(chosen === "counted" && { only: "counted" }) };
  const tone = chosen === "counted" ? "passed" : shadow ? "shadow" : "refused";
  return rankingCard(context, { title: "Top clients", query, tone, filters: [choices("Requests", "show", views, chosen)] });
}

/**
 * @param {api.Status} status
 * @param {api.Rule} rule
 * @param {string} scope
 */
function traffic(status, { name, shadow }, scope) {
  const [now, { seen, refused }] = [currentRates(status.timeline), totals(status, name)];
  const lines = { passed: "Allowed", refused: shadow ? "Would have refused" : "Refused" };
  const figures = [
    figure(lines.passed, number(now.passed), "/s", "passed"),
    figure(lines.refused, number(now.refused), "/s", "refused"),
    figure("Since the start", number(refused), ` of ${number(seen)}, ${percent(refused, seen)}`),
  ];
  return card({ id: "traffic", title: "Traffic", scope }, element("dl", "figures", ...figures), chart(status.timeline, lines));
}

/** @param {unknown} value */
const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 1).replace(/"|\n */g, (it) => (it === '"' ? "" : " ")));

/** @param {api.Rule} rule */
function definition(rule) {
  const override = (/** @type {api.Override} */ it) => {
    const terms = [allowance(it), it.cost !== undefined && `a cost of ${plain(it.cost)}`].filter(Boolean).join(" and ");
    return element("p", "", terms, element("span", "faint", ` if ${condition(it.when)}`));
  };
  const others = Object.entries(rule).filter(([name]) => !SHOWN_APART.has(name));
  return card(
    { id: "definition", title: "What it says" },
    facts([
      ["match", rule.match ? condition(rule.match) : "every request"],
      ["unless", rule.unless && condition(rule.unless)],
      [rule.key ? "limit" : "action", allowance(rule) ?? rule.action],
      ["overrides", rule.overrides && element("div", "", ...rule.overrides.map(override))],
      ["key", rule.key?.join(", ")],
      ...others.map(([name, value]) => /** @type {[string, string]} */ ([name, plain(value)])),
    ]),
  );
}
