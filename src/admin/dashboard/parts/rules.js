// A table of rules, with those that have refused the most first, and those in shadow last.

import { element } from "../dom.js";
import { allowance, number, percent } from "../format.js";
import { bar, empty, table, tag } from "./layout.js";
import { ruleLink } from "./links.js";

/** @import {Rule, Status} from "../api.js" */

const COLUMNS = [
  { name: "Rule", class: "lead" },
  { name: "Limit", class: "wide" },
  { name: "Requests", class: "number" },
  { name: "Refused", class: "number" },
  { name: "Share refused", class: "gauge" },
];

/**
 * A shadow rule counts as refusing what it would have.
 * @param {Status} status
 * @param {string} rule
 */
export function totals(status, rule) {
  const [passed, refused] = (Object.hasOwn(status.totals, rule) && status.totals[rule]) || [0, 0];
  return { seen: passed + refused, refused };
}

/**
 * @param {Rule[]} rules
 * @param {Status} status
 * @param {number} most
 */
export function rulesTable(rules, status, most) {
  const measured = rules.map((rule) => ({ rule, ...totals(status, rule.name) }));
  measured.sort((a, b) => Number(a.rule.shadow) - Number(b.rule.shadow) || b.refused - a.refused || b.seen - a.seen);
  const rows = measured.slice(0, most).map(({ rule, seen, refused }) => ({
    key: rule.name,
    cells: [
      element("span", "named", ruleLink(rule.name), rule.shadow && tag("shadow", "shadow")),
      element("span", "", allowance(rule) ?? rule.action, rule.key && element("span", "faint", ` by ${rule.key.join(", ")}`)),
      number(seen),
      number(refused),
      element("div", "", bar(refused / seen, rule.shadow ? "shadow" : "refused"), element("span", "", percent(refused, seen))),
    ],
  }));
  return rows.length ? table(COLUMNS, rows) : empty("No rules.");
}
