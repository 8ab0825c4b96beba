// The heaviest clients.

import * as api from "../api.js";
import { element } from "../dom.js";
import { number } from "../format.js";
import { bar, card, choices, empty, more, oneOf, storeScope } from "./layout.js";
import { clientLink, clientText, counterLink } from "./links.js";

const WINDOWS = { "1m": "1 min", "5m": "5 min", "1h": "1 h" };
const FEW = 10;
const MANY = 200;

/**
 * @param {import("../route.js").Context} context
 * @param {{title: string, query: Record<string, string>, tone: string, filters: import("../dom.js").Child[]}} subject
 */
export async function rankingCard({ params, status, rules }, { title, query, tone, filters }) {
  const window = oneOf(WINDOWS, params.window);
  const shown = params.top === "all" ? MANY : FEW;
  const { top, partial } = await api.ranking({ ...query, window, k: String(shown + 1) });

  const label = (/** @type {string} */ key, /** @type {string | undefined} */ id) => {
    if (id) return counterLink(rules.get(query.rule ?? "")?.key ?? [], key, id);
    return query.by === "path" ? clientText(key) : clientLink(query.by === "range" ? "ip" : (query.by ?? "ip"), key);
  };
  const rows = top.slice(0, shown).map(({ key, count, id }) =>
    element("li", { "data-key": id ?? key }, label(key, id), element("span", "count", number(count)), bar(count / (top[0]?.count ?? 1), tone)),
  );
  const scope = partial ? "this gateway only, since Redis is down" : `${storeScope(status)}, estimated`;
  return card(
    { id: "top", title, scope, tools: choices("Window", "window", WINDOWS, window) },
    filters.length > 0 && element("div", "filters", ...filters),
    rows.length ? element("ol", "ranking", ...rows) : empty("No such requests in this window."),
    shown === FEW && top.length > FEW && more("Show more", { top: "all" }),
  );
}
