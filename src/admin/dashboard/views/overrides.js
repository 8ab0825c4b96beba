// The limits that operators have changed for a while.

import { endOverride } from "../actions/limits.js";
import * as api from "../api.js";
import { element } from "../dom.js";
import { change, duration, number, visible } from "../format.js";
import { button, card, empty, footnote, page, storeScope, table, tag } from "../parts/layout.js";
import { counterLink, ruleLink } from "../parts/links.js";

const MOST_ROWS = 200;
const COLUMNS = [{ name: "Client", class: "lead" }, { name: "Rule" }, { name: "Limit" }, { name: "Ends in" }, { name: "Why", class: "wide" }, { name: "", class: "number" }];

/** @param {import("../route.js").Context} context */
export async function overridesView({ status, rules }) {
  const { overrides } = await api.overrides();
  const rows = overrides.slice(0, MOST_ROWS).map((override) => {
    const { rule, key, id, in_force, ends_in, reason } = override;
    const limit = element("span", "named", change(override), !in_force && tag("bad", "not in force"));
    const end = status.may_change && button("End override", "end-override", () => endOverride(override));
    return { key: `${rule} ${id}`, cells: [counterLink(rules.get(rule)?.key ?? [], key, id), ruleLink(rule), limit, duration(ends_in), visible(reason ?? ""), end] };
  });
  return page(
    { title: "Overrides", about: ["To change a client's limit for a while, open its page and press Change limit."] },
    card(
      { id: "overrides", title: "Current", scope: storeScope(status) },
      rows.length ? table(COLUMNS, rows) : empty("Every client has its usual limits."),
      overrides.length > MOST_ROWS && footnote(`There are ${number(overrides.length - MOST_ROWS)} more. Search for a client to see its own.`),
    ),
  );
}
