// What only an account has: keys, a parent and members, a ledger, and a history.

import { issueKey, keyName, revokeKey, rotateKey } from "../actions/accounts.js";
import * as api from "../api.js";
import { element } from "../dom.js";
import { amount, counted, dollars, moment, number, visible } from "../format.js";
import { keptHistory } from "../history.js";
import { barChart } from "./chart.js";
import { button, buttons, card, choices, empty, facts, footnote, more, oneOf, table } from "./layout.js";
import { clientLink, clientText } from "./links.js";

/** @import {Context} from "../route.js" */

const FEW = 20;
const MANY = 1000;
const DAYS = 30;
const DAY_MS = 86_400_000;
const MOST_LEDGERS = 5;
const ENTRY_KINDS = new Map([["grant", "Granted"], ["take_back", "Taken back"], ["spend", "Spent"], ["expiry", "Expired"]]);

/** @param {Record<string, string>} fields */
export const fieldTags = (fields) =>
  Object.entries(fields).filter(([, text]) => text).map(([name, text]) => element("span", "tag", element("span", "faint", `${visible(name)} `), visible(text)));

/**
 * A card whose source is down says so, and leaves the rest of the page alone.
 * @param {{id: string, title: string}} head
 * @param {() => Promise<HTMLElement | false>} load
 */
async function orFault(head, load) {
  try {
    return await load();
  } catch (error) {
    if (!(error instanceof api.Problem) || error.status === 401) throw error;
    return card(head, empty(error.message));
  }
}

/**
 * @param {api.Status} status
 * @param {api.Key} key
 */
const hasExpired = ({ time }, { expires }) => Boolean(expires && Date.parse(expires) <= time);

/**
 * A team needs no key of its own. If the database is down, the cards say so.
 * @param {Context} context
 * @param {string} account
 */
export function lacksKey({ status }, account) {
  return Promise.all([api.keys(account, { limit: String(FEW) }), api.accounts({ parent: account, limit: "1" })]).then(
    ([{ keys, next }, members]) => !next && keys.every((key) => hasExpired(status, key)) && members.accounts.length === 0,
    () => false,
  );
}

/**
 * @param {Context} context
 * @param {string} account
 */
export function keysCard({ params, status }, account) {
  const { may_change } = status;
  const head = { id: "keys", title: "Keys" };
  const columns = [{ name: "Key", class: "lead" }, { name: "Made" }, { name: "Last used" }, { name: "Expires" }, { name: "", class: "wide" }];
  const row = (/** @type {api.Key} */ key) => {
    const { id, name, last_characters, fields, created, last_used, expires } = key;
    const label = element("span", "named", clientText(keyName(key)), name && last_characters && element("span", "faint", `…${last_characters}`), ...fieldTags(fields));
    const controls = may_change && buttons(button("Rotate", "rotate", () => rotateKey(key)), button("Revoke", "revoke", () => revokeKey(key)));
    const end = expires ? element("span", "", hasExpired(status, key) && "expired ", moment(expires)) : "never";
    return { key: id, cells: [label, moment(created), last_used ? moment(last_used) : "not yet", end, controls] };
  };
  return orFault(head, async () => {
    const { keys, next } = await api.keys(account, { limit: String(params.keys ? MANY : FEW), after: params.keys_after ?? "" });
    return card(
      { ...head, tools: may_change && button("Make a key", "issue", () => issueKey(account)) },
      keys.length ? table(columns, keys.toSorted((a, b) => b.created.localeCompare(a.created)).map(row)) : empty("It has no key that works."),
      next && more("Show more", params.keys ? { keys_after: next } : { keys: "all" }),
    );
  });
}

/**
 * @param {Context} context
 * @param {api.Account} account
 */
export function teamCard({ params }, { id, parent }) {
  const head = { id: "team", title: "Parent and members" };
  return orFault(head, async () => {
    const { accounts, next } = await api.accounts({ parent: id, limit: String(params.members ? MANY : FEW), after: params.members_after ?? "" });
    const members = element("div", "callers", ...accounts.map((member) => clientLink("account", member.id)));
    return card(
      head,
      facts([["parent", parent ? clientLink("account", parent) : "none"], ["members", accounts.length ? members : "none"]]),
      next && more("Show more", params.members ? { members_after: next } : { members: "all" }),
    );
  });
}

/**
 * One for each rule under which the client has had credits.
 * @param {Context} context
 * @param {api.Counter[]} counters
 */
export function ledgerCards({ params, rules }, counters) {
  const takesCredits = (/** @type {api.Counter} */ { rule, is_own }) => is_own && rules.get(rule)?.limit !== undefined && !rules.get(rule)?.scope;
  const balance = (/** @type {api.Counter} */ { tiers }) => Math.max(0, ...tiers.map(({ credits, debt }) => credits + debt));
  const likeliest = counters.filter(takesCredits).toSorted((a, b) => balance(b) - balance(a)).slice(0, MOST_LEDGERS);
  const columns = [{ name: "When", class: "lead" }, { name: "What", class: "wide" }, { name: "Amount", class: "number" }, { name: "Balance", class: "number" }];
  return likeliest.toSorted((a, b) => a.rule.localeCompare(b.rule)).map((counter) => {
    const head = { id: `ledger-${counter.rule}-${counter.id}`, title: `Ledger under ${counter.rule}` };
    return orFault(head, async () => {
      const { entries, next, note, unit } = await api.ledger({ rule: counter.rule, client: counter.id, limit: String(params.ledger ? MANY : FEW) });
      if (entries.length === 0) return balance(counter) > 0 && card(head, empty(note ?? "No entries yet."));
      const rows = entries.map(({ time, kind, amount: units, balance, reason }, at) => ({
        key: String(at),
        cells: [moment(time), element("span", "", ENTRY_KINDS.get(kind), reason && element("span", "faint", ` ${visible(reason)}`)), amount(units, unit), amount(balance, unit)],
      }));
      return card({ ...head, scope: counter.key ?? "" }, table(columns, rows), next !== null && !params.ledger && more("Show more", { ledger: "all" }));
    });
  });
}

/**
 * @param {Context} context
 * @param {string} account
 */
export function dailyCard({ params, status }, account) {
  const head = { id: "daily", title: "Use by day" };
  const days = Array.from({ length: DAYS }, (_, at) => new Date(status.time - (DAYS - 1 - at) * DAY_MS).toISOString().slice(0, 10));
  return orFault(head, async () => {
    const history = await keptHistory({ account, by: "", every: "day", since: days[0] ?? "" });
    if (!history) return card(head, empty("Adding it up…"));
    const total = (/** @type {"requests" | "refused" | "cost"} */ what, day = "") =>
      history.rows.filter((row) => row.period_start?.startsWith(day)).reduce((sum, row) => sum + (row[what] ?? 0), 0);
    const options = { requests: "Requests", refused: "Refused", ...(total("cost") > 0 && { cost: "Dollars" }) };
    const shown = /** @type {keyof typeof options} */ (oneOf(options, params.daily));
    const summary = (day = "") =>
      [counted(total("requests", day), "request"), `${number(total("refused", day))} refused`, options.cost && dollars(total("cost", day))].filter(Boolean).join(", ");
    const bars = days.map((day) => ({ name: day, value: total(shown, day), tip: `${day}\n${summary(day)}` }));
    return card(
      { ...head, scope: `the last ${DAYS} days, in UTC`, tools: choices("What to draw", "daily", options, shown) },
      element("p", "", summary()),
      barChart(`${options[shown]} by day`, bars, shown === "cost" ? dollars : number),
      history.note && footnote(history.note),
    );
  });
}
