// All rules.

import { number } from "../format.js";
import { scopeOf } from "../parts/fleet.js";
import { card, filterBox, footnote, page } from "../parts/layout.js";
import { rulesTable } from "../parts/rules.js";

const MOST_ROWS = 200;

/** @param {import("../route.js").Context} context */
export function rulesView(context) {
  const [{ params: { filter = "" }, status, rules }, scope] = [context, scopeOf(context)];
  const found = [...rules.values()].filter(({ name }) => name.toLowerCase().includes(filter.trim().toLowerCase()));
  const about = ["Every rule that matches a request applies to it. A shadow rule counts what it would have refused."];
  return page(
    { title: "Rules", about, action: scope.choices },
    card(
      { id: "rules", title: "Live rules", scope: `${scope.label}, since the start`, tools: filterBox("rule-filter", "Filter by name", filter) },
      rulesTable(found, status, MOST_ROWS),
      found.length > MOST_ROWS && footnote(`There are ${number(found.length - MOST_ROWS)} more. Filter by name to see them.`),
    ),
  );
}
