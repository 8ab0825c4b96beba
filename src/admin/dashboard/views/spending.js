// What was spent in a month, and by whom.

import * as api from "../api.js";
import { downloadCsv } from "../csv.js";
import { element } from "../dom.js";
import { amount, dollars, number } from "../format.js";
import { keptHistory } from "../history.js";
import { figure } from "../parts/chart.js";
import { button, card, choices, empty, filterBox, more, notice, oneOf, page, table } from "../parts/layout.js";
import { clientLink, clientText } from "../parts/links.js";
import { following } from "../route.js";

/** @import {Dimension, HistoryRow} from "../api.js" */
/** @import {Context} from "../route.js" */

const DIMENSIONS = { account: "Account", parent: "Team", model: "Model", server: "Server" };
const MONTHS = 36;
const PAGE = 50;

/** @param {Context} context */
export async function spendingView(context) {
  const { params, status } = context;
  if (!status.keeps_history) return sinceTheStart(context);
  const by = /** @type {Dimension} */ (oneOf(DIMENSIONS, params.by));
  const now = new Date(status.time).toISOString().slice(0, 7);
  const month = /^\d{4}-(0[1-9]|1[0-2])$/.test(params.month ?? "") ? (params.month ?? now) : now;
  const zone = params.zone || "UTC";
  const query = { by, since: `${month}-01`, until: `${shifted(month, 1)}-01`, timezone: zone };
  const history = await keptHistory(query);

  const months = [...new Set([month, ...Array.from({ length: MONTHS }, (_, back) => shifted(now, -back))])].toSorted().toReversed();
  const zones = [...new Set(["UTC", zone, Intl.DateTimeFormat().resolvedOptions().timeZone])];
  const period = [picker("month", "Month", months, month, monthName), zones.length > 1 && picker("zone", "Time zone", zones, zone, String)];
  const rows = history && byMoney(history.rows);
  const download = rows && button("Download CSV", "download", () => downloadCsv(`spending-${month}-by-${DIMENSIONS[by].toLowerCase()}.csv`, csvOf(context, rows, by)));
  return page(
    { title: "Spending", about: [`${monthName(month)}, in ${zone}${month === now ? ", so far" : ""}.`], action: element("div", "buttons", ...period, download) },
    history?.note && notice("warning", "These are not all gateways' figures", history.note),
    spendingCard(context, rows, by, DIMENSIONS, history?.note ? "this gateway" : ""),
  );
}

/**
 * Without accounts there is no history.
 * @param {Context} context
 */
async function sinceTheStart(context) {
  const dimensions = { model: DIMENSIONS.model, ...(context.status.has_accounts && { account: DIMENSIONS.account }) };
  const by = /** @type {"model" | "account"} */ (oneOf(dimensions, context.params.by));
  /** @type {Map<string | null, HistoryRow>} */
  const groups = new Map();
  for (const { calls, cost, tokens: [input = 0, cached = 0, written = 0, output = 0], units, [by]: name } of (await api.spending()).spending) {
    const row = { requests: calls, refused: 0, input_tokens: input, cached_tokens: cached, cache_write_tokens: written, output_tokens: output, cost, units };
    groups.set(name, { ...sum([row, groups.get(name) ?? []].flat()), [by]: name });
  }
  const why = "Months are kept for accounts, given a data folder or a database. These are the model calls of this gateway since it started.";
  return page({ title: "Spending" }, notice("neutral", "No history is kept", why), spendingCard(context, byMoney([...groups.values()]), by, dimensions, "this gateway"));
}

/**
 * @param {Context} context
 * @param {HistoryRow[] | undefined} rows
 * @param {Dimension} by
 * @param {Record<string, string>} dimensions
 * @param {string} scope
 */
function spendingCard(context, rows, by, dimensions, scope) {
  const { filter = "", page: pageText } = context.params;
  const head = { id: "spending", title: `By ${DIMENSIONS[by].toLowerCase()}`, scope, tools: filterBox("spending-filter", "Filter by name", filter) };
  const tabs = element("div", "filters", choices("Group by", "by", dimensions, by));
  if (!rows?.length) return card(head, tabs, empty(rows ? "Nothing was used." : "Adding it up…"));

  const found = rows.filter((row) => (row[by] ?? "").toLowerCase().includes(filter.trim().toLowerCase()));
  const [all, pages] = [sum(rows), Math.ceil(found.length / PAGE)];
  const at = Math.max(1, Math.min(Math.floor(Number(pageText)) || 1, pages));
  const columns = columnsOf(context, all);
  const cells = (/** @type {HistoryRow} */ row) => columns.map(({ of, show }) => show(of(row)));
  const lines = found.slice((at - 1) * PAGE, at * PAGE).map((row) => ({ key: JSON.stringify(row[by]), cells: [label(by, row[by]), ...cells(row)] }));
  const total = { key: "total", cells: [filter.trim() ? `Total of ${number(found.length)} found` : "Total", ...cells(sum(found))] };
  const figures = [all.cost !== undefined && figure("Spent", dollars(all.cost), ""), figure("Requests", number(all.requests), ""), figure("Tokens", number(inputOf(all) + all.output_tokens), "")];
  return card(
    head,
    tabs,
    element("dl", { id: "totals", class: "figures" }, ...figures),
    table([{ name: DIMENSIONS[by], class: "lead" }, ...columns.map(({ name }) => ({ name, class: "number" }))], [...lines, total]),
    pages > 1 && element("div", "paging", at > 1 && more("Previous", { page: String(at - 1) }), element("span", "footnote", `Page ${at} of ${number(pages)}`), at < pages && more("Next", { page: String(at + 1) })),
  );
}

/** @param {HistoryRow} row */
const inputOf = (row) => row.input_tokens + row.cached_tokens + row.cache_write_tokens;

/**
 * A rule that prices tokens itself has a column too.
 * @param {Context} context
 * @param {HistoryRow} total
 * @returns {{name: string, of: (row: HistoryRow) => number, show: (value: number) => string}[]}
 */
function columnsOf({ rules }, total) {
  const inTokens = Object.keys(total.units).filter((rule) => JSON.stringify(rules.get(rule)?.cost ?? "").includes("tokens")).toSorted();
  return [
    ...(total.cost === undefined ? [] : [{ name: "Cost", of: (/** @type {HistoryRow} */ row) => row.cost ?? 0, show: dollars }]),
    { name: "Requests", of: (row) => row.requests, show: number },
    { name: "Input tokens", of: inputOf, show: number },
    { name: "Output tokens", of: (row) => row.output_tokens, show: number },
    ...inTokens.map((rule) => ({
      name: `Spent under ${rule}`,
      of: (/** @type {HistoryRow} */ { units }) => (Object.hasOwn(units, rule) && units[rule]) || 0,
      show: (/** @type {number} */ value) => amount(value, rules.get(rule)?.unit),
    })),
  ];
}

/**
 * @param {Context} context
 * @param {HistoryRow[]} rows
 * @param {Dimension} by
 */
function csvOf(context, rows, by) {
  const columns = columnsOf(context, sum(rows));
  const head = [DIMENSIONS[by], ...columns.map(({ name }) => (name === "Cost" ? "Cost in USD" : name))];
  return [head, ...rows.map((row) => [row[by] ?? "", ...columns.map(({ name, of }) => of(row) / (name === "Cost" ? 1e6 : 1))])];
}

/**
 * @param {HistoryRow[]} rows
 * @returns {HistoryRow}
 */
function sum(rows) {
  const of = (/** @type {keyof api.Use} */ field) => rows.reduce((total, row) => total + (row[field] ?? 0), 0);
  /** @type {Map<string, number>} */
  const units = new Map();
  for (const row of rows) for (const [rule, count] of Object.entries(row.units)) units.set(rule, count + (units.get(rule) ?? 0));
  const cost = rows.some((row) => row.cost !== undefined) ? of("cost") : undefined;
  const tokens = { input_tokens: of("input_tokens"), cached_tokens: of("cached_tokens"), cache_write_tokens: of("cache_write_tokens"), output_tokens: of("output_tokens") };
  return { requests: of("requests"), refused: of("refused"), ...tokens, cost, units: Object.fromEntries(units) };
}

/**
 * Without prices, by what the rules have charged.
 * @param {HistoryRow[]} rows
 */
function byMoney(rows) {
  const charged = (/** @type {HistoryRow} */ { units }) => Math.max(0, ...Object.values(units));
  return rows.toSorted((a, b) => (b.cost ?? 0) - (a.cost ?? 0) || charged(b) - charged(a) || b.requests - a.requests);
}

/**
 * @param {Dimension} by
 * @param {string | null | undefined} name
 */
function label(by, name) {
  if (!name) return element("span", "faint", `no ${DIMENSIONS[by].toLowerCase()}`);
  return by === "account" || by === "parent" ? clientLink("account", name) : clientText(name);
}

/**
 * @param {string} name of the parameter
 * @param {string} label
 * @param {string[]} values
 * @param {string} chosen
 * @param {(value: string) => string} show
 */
function picker(name, label, values, chosen, show) {
  const options = values.map((value) => new Option(show(value), value, value === chosen, value === chosen));
  return element("select", { id: name, "data-key": name, "aria-label": label, ...following(name, { page: "" }) }, ...options);
}

/**
 * @param {string} month as in 2030-05
 * @param {number} months
 */
function shifted(month, months) {
  const date = new Date(month);
  date.setUTCMonth(date.getUTCMonth() + months);
  return date.toISOString().slice(0, 7);
}

/** @param {string} month */
const monthName = (month) => new Date(month).toLocaleDateString("en", { month: "long", year: "numeric", timeZone: "UTC" });
