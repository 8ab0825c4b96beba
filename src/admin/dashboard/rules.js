// The rules, with those that refuse the most first.

import { bar, byId, element, fill, number, percent, setText } from "./dom.js";

/** @typedef {import("./api.js").Rule} Rule */

const MOST_ROWS = 100;
/** Rates are taken over this many polls. */
const POLLS = 4;

const filter = byId("rule-filter", HTMLInputElement);
/** @type {{time: number, decisions: Map<string, import("./api.js").Decisions>}[]} */
let polls = [];
/** @type {Rule[]} */
let rules = [];

filter.addEventListener("input", render);

/**
 * @param {Rule[]} live
 * @param {import("./api.js").Status["decisions"]} decisions
 */
export function showRules(live, decisions) {
  rules = live;
  polls = [...polls, { time: performance.now(), decisions: new Map(Object.entries(decisions)) }].slice(-POLLS);
  render();
}

/** @param {import("./api.js").Tier} tier */
export function allowance(tier) {
  return tier.concurrency ? `${tier.concurrency} at once` : tier.limit;
}

/** @param {import("./api.js").Decisions | undefined} decisions */
function totals(decisions) {
  if (!decisions) return { seen: 0, refused: 0 };
  const refused = decisions.limited + decisions.blocked + decisions.shadowed;
  return { seen: refused + decisions.allowed + decisions.delayed + decisions.exempt, refused };
}

/** @param {Rule} rule */
function measure(rule) {
  const [first, last] = [polls[0], polls.at(-1)];
  const [before, now] = [totals(first?.decisions.get(rule.name)), totals(last?.decisions.get(rule.name))];
  const seconds = Math.max((last?.time ?? 0) - (first?.time ?? 0), 1) / 1000;
  const rate = (/** @type {"seen" | "refused"} */ kind) => Math.max(now[kind] - before[kind], 0) / seconds;
  return { rule, seen: rate("seen"), refused: rate("refused"), total: now.refused };
}

/** @param {ReturnType<typeof measure>} measured */
function row({ rule, seen, refused, total }) {
  const name = element("td", "", rule.name, rule.shadow ? element("span", "tag faint", "shadow") : "");
  name.title = rule.file;
  const key = rule.key ? element("span", "faint", ` by ${rule.key.join(", ")}`) : "";
  return element(
    "tr",
    "",
    name,
    element("td", "", allowance(rule) ?? rule.action, key),
    element("td", "number", number(seen)),
    element("td", "number", number(refused)),
    element("td", "gauge", bar(seen ? refused / seen : 0, rule.shadow ? "shadow" : "refused")),
    element("td", "", percent(refused, seen)),
    element("td", "number", number(total)),
  );
}

function render() {
  const wanted = filter.value.trim().toLowerCase();
  const found = rules.filter((rule) => rule.name.toLowerCase().includes(wanted)).map(measure);
  found.sort((a, b) => b.refused - a.refused || b.seen - a.seen || b.total - a.total);
  fill("rules", found.slice(0, MOST_ROWS).map(row));
  const more = found.length > MOST_ROWS ? `${number(found.length - MOST_ROWS)} more. Filter by name to see them.` : "";
  setText("rules-note", found.length ? more : "No rules.");
}
