// The first page: traffic, who is behind it, and who is being refused.

import * as api from "../api.js";
import { element } from "../dom.js";
import { number } from "../format.js";
import { chart, currentRates, figure } from "../parts/chart.js";
import { scopeOf } from "../parts/fleet.js";
import { card, choices, oneOf, page } from "../parts/layout.js";
import { rankingCard } from "../parts/ranking.js";
import { refusalsCard } from "../parts/refusals.js";
import { rulesTable } from "../parts/rules.js";
import { address } from "../route.js";

const LINES = { passed: "Allowed", refused: "Refused", errors: "Upstream errors", failed: "Invalid or unavailable" };
const GROUPINGS = { ip: "Addresses", range: "Ranges", user: "Users", path: "Paths" };
const REQUESTS = { "": "All", limited: "Refused", shadowed: "Shadow" };
const TONES = new Map([["limited", "refused"], ["shadowed", "shadow"]]);
const REFUSALS = 6;
const RULES = 8;

/** @param {import("../route.js").Context} context */
export async function overview(context) {
  const [{ params, status, rules }, scope] = [context, scopeOf(context)];
  const groupings = status.has_accounts ? { account: "Accounts", ...GROUPINGS } : GROUPINGS;
  const [by, only] = [oneOf(groupings, params.by), oneOf(REQUESTS, params.only)];
  const filters = [choices("Group by", "by", groupings, by), choices("Requests", "only", REQUESTS, only)];
  const [ranking, { refusals }] = await Promise.all([
    rankingCard(context, { title: "Top clients", query: { by, ...(only && { only }) }, tone: TONES.get(only) ?? "passed", filters }),
    api.refusals({ ...scope.query, only: "limited", k: String(REFUSALS) }),
  ]);
  return page(
    { title: "Overview", action: scope.choices },
    traffic(status, scope.label),
    element("div", "pair", ranking, refusalsCard(context, refusals)),
    card(
      { id: "rules", title: "Rules that refuse the most", scope: `${scope.label}, since the start` },
      rulesTable([...rules.values()], status, RULES),
      rules.size > RULES && element("a", { class: "more", href: address("rules") }, `All ${number(rules.size)} rules`),
    ),
  );
}

/**
 * @param {api.Status} status
 * @param {string} scope
 */
function traffic({ timeline, connections, queued }, scope) {
  const now = currentRates(timeline);
  const kinds = /** @type {(keyof typeof LINES)[]} */ (Object.keys(LINES));
  const figures = [
    ...kinds.map((kind) => figure(LINES[kind], number(now[kind]), "/s", kind)),
    figure("Connections", number(connections), ""),
    figure("Queued", number(queued), ""),
  ];
  return card({ id: "traffic", title: "Traffic", scope }, element("dl", "figures", ...figures), chart(timeline, LINES));
}
