// The upstreams: their capacity, who waits and is shed, and the state of their servers.

import * as api from "../api.js";
import { element } from "../dom.js";
import { counted, duration, listed, number, visible } from "../format.js";
import { figure } from "../parts/chart.js";
import { scopeOf } from "../parts/fleet.js";
import { bar, card, empty, notice, page, table, tag } from "../parts/layout.js";
import { clientText, upstreamLink } from "../parts/links.js";
import { refusalsCard } from "../parts/refusals.js";

/** @import {Context} from "../route.js" */

const PRIORITIES = ["high", "normal", "low"];
const SHED = 10;
const numbers = (/** @type {string[]} */ ...names) => names.map((name) => ({ name, class: "number" }));

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => string} nameOf
 */
function grouped(items, nameOf) {
  /** @type {Map<string, T[]>} */
  const groups = new Map();
  for (const item of items) groups.set(nameOf(item), [...(groups.get(nameOf(item)) ?? []), item]);
  return groups;
}

/**
 * @param {api.Upstream[]} reports one upstream's, from each gateway
 * @param {"in_flight" | "waiting" | "shed"} what
 */
const total = (reports, what, priorities = PRIORITIES) =>
  reports.flatMap(({ queue }) => priorities.map((priority) => queue?.priorities[priority]?.[what] ?? 0)).reduce((sum, count) => sum + count, 0);

/** @param {api.Upstream[]} reports */
const capacity = (reports) => [...new Set(reports.flatMap((report) => report.capacity))].join(", ");

/** @param {Context} context */
export async function upstreamsView(context) {
  const { upstreams } = await api.upstreams();
  const rows = [...grouped(upstreams, ({ name }) => name)].map(([name, reports]) => {
    const servers = [...grouped(reports.flatMap((report) => report.servers), (server) => server.name).values()];
    const down = servers.filter((each) => each.some(({ up }) => !up)).length;
    const state = element("span", "named", counted(servers.length, "server"), down > 0 && tag("bad", `${down} down`));
    const counts = /** @type {const} */ (["in_flight", "waiting", "shed"]).map((what) => (reports.some(({ queue }) => queue) ? number(total(reports, what)) : "–"));
    return { key: name, cells: [upstreamLink(name), capacity(reports) || "none set", state, ...counts] };
  });
  const columns = [{ name: "Upstream", class: "lead" }, { name: "Capacity", class: "wide" }, { name: "Servers" }, ...numbers("In flight", "Waiting", "Shed")];
  return page({ title: "Upstreams" }, card({ id: "upstreams", title: "Now", scope: scopeOf(context).label }, rows.length ? table(columns, rows) : empty("This gateway proxies nothing.")));
}

/** @param {Context} context */
export async function upstreamView(context) {
  const name = context.params.name ?? "";
  const [{ upstreams }, { refusals }] = await Promise.all([api.upstreams(), api.refusals({ scope: "fleet", upstream: name, k: String(SHED) })]);
  const reports = upstreams.filter((upstream) => upstream.name === name);
  if (reports.length === 0) return page({ title: "There is no such upstream" }, notice("neutral", "It may have been renamed or removed."));
  const [hasQueue, scope] = [reports.some(({ queue }) => queue), scopeOf(context).label];
  return page(
    { title: name, kind: "Upstream", about: [capacity(reports) ? `Its capacity is ${capacity(reports)}.` : "It has no capacity of its own."] },
    hasQueue && element("div", "pair", queueCard(reports, scope), refusalsCard(context, refusals, "Latest to be shed")),
    serversCard(reports, scope),
  );
}

/**
 * @param {api.Upstream[]} reports
 * @param {string} scope
 */
function queueCard(reports, scope) {
  const limits = reports.flatMap(({ queue }) => queue?.limit ?? []);
  const figures = [
    figure("In flight", number(total(reports, "in_flight")), limits.length ? ` of ${number(limits.reduce((sum, limit) => sum + limit))}` : ""),
    figure("Waiting", number(total(reports, "waiting")), ""),
  ];
  const rows = PRIORITIES.map((priority) => ({
    key: priority,
    cells: [priority, .../** @type {const} */ (["in_flight", "waiting", "shed"]).map((what) => number(total(reports, what, [priority])))],
  }));
  const columns = [{ name: "Priority", class: "lead" }, ...numbers("In flight", "Waiting", "Shed since the start")];
  return card({ id: "queue", title: "Queue", scope }, element("dl", "figures", ...figures), table(columns, rows));
}

/**
 * @param {api.Upstream[]} reports
 * @param {string} scope
 */
function serversCard(reports, scope) {
  const all = reports.flatMap(({ gateway, servers }) => servers.map((server) => ({ ...server, gateway })));
  const rows = [...grouped(all, ({ name }) => name)].map(([name, each]) => {
    const fault = (/** @type {string} */ text, /** @type {typeof each} */ some) =>
      some.length > 0 && element("span", "named", tag("bad", text), some.length < each.length && `at ${listed(some.map(({ gateway }) => gateway))}`);
    const faults = [fault("down", each.filter(({ up }) => !up)), fault("failing", each.filter(({ load }) => load?.is_resting))].filter(Boolean);
    const label = element("span", "named", clientText(name), each[0]?.is_backup && tag("", "backup"), element("span", "faint", each[0]?.capacity.join(", ")));
    const inFlight = each.some(({ load }) => load) ? number(each.reduce((sum, { load }) => sum + (load?.in_flight ?? 0), 0)) : "–";
    const models = [...grouped(each.flatMap(({ load }) => load?.models ?? []), (model) => model.name ?? "")].toSorted(([a], [b]) => a.localeCompare(b));
    const quotas = models.length ? element("div", "tiers", ...models.map(([model, views]) => quotaOf(model, views))) : element("span", "faint", "no quota is known");
    return { key: name, cells: [label, element("div", "", ...(faults.length ? faults : ["up"])), inFlight, quotas] };
  });
  return card({ id: "servers", title: "Servers", scope }, table([{ name: "Server", class: "lead" }, { name: "State" }, ...numbers("In flight"), { name: "Quota", class: "wide" }], rows));
}

/**
 * Each gateway has an estimate of the provider's one count. The lowest is shown.
 * @param {string} model
 * @param {api.Model[]} views
 */
function quotaOf(model, views) {
  const paused = Math.max(...views.map(({ paused_for }) => paused_for));
  const tags = [paused > 0 && tag("bad", `paused for ${duration(paused)}`), views.some(({ is_resting }) => is_resting) && tag("bad", "failing")];
  const gauges = [...grouped(views.flatMap(({ quotas }) => quotas), ({ unit }) => unit)].flatMap(([unit, each]) => {
    const [limit, remaining] = [Math.max(...each.map((it) => it.limit)), Math.min(...each.map((it) => it.remaining))];
    return [element("span", "", `about ${number(remaining)} of ${number(limit)} ${unit} left`), bar(1 - remaining / limit, remaining < limit / 5 ? "warning" : "passed")];
  });
  return element("div", "tier", element("div", "", element("span", "named", model && element("strong", "", visible(model)), ...tags)), ...gauges);
}
