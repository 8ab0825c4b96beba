// A table of bans.

import { liftBan } from "../actions/bans.js";
import { element } from "../dom.js";
import { duration, fieldName, visible } from "../format.js";
import { button, table } from "./layout.js";
import { clientLink, counterLink, ruleLink } from "./links.js";

const COLUMNS = [
  { name: "Client", class: "lead" },
  { name: "Kind" },
  { name: "Ends in" },
  { name: "Why", class: "wide" },
  { name: "", class: "number" },
];

/**
 * @param {import("../api.js").Ban[]} bans
 * @param {import("../api.js").Status} status
 */
export function bansTable(bans, { may_change }) {
  const rows = bans.map((ban) => {
    const { field, value, reason, rule, id = "", banned_for } = ban;
    const cells = [
      rule ? counterLink(field.split(" "), value, id) : clientLink(field, value ?? ""),
      fieldName(field),
      duration(banned_for),
      rule ? element("span", "", "Went over ", ruleLink(rule)) : visible(reason ?? "Banned by hand"),
      may_change && button("Lift ban", "lift", () => liftBan(ban)),
    ];
    return { key: JSON.stringify([rule, id, field, value]), cells };
  });
  return table(COLUMNS, rows);
}
