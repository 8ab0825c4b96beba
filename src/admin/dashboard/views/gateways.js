// The gateways that run, and what each runs.

import { element } from "../dom.js";
import { ago, counted, visible } from "../format.js";
import { nameOf, oddOnes, runningOtherRules } from "../parts/fleet.js";
import { card, footnote, notice, page, table, tag } from "../parts/layout.js";
import { clientText } from "../parts/links.js";

const COLUMNS = [{ name: "Gateway", class: "lead" }, { name: "Version" }, { name: "Started" }, { name: "Rules" }, { name: "Accounts" }, { name: "State", class: "wide" }];

/** @param {import("../route.js").Context} context */
export function gatewaysView({ status: { id, fleet, time, store } }) {
  const { gateways, silent, partial } = fleet;
  const [otherRules, otherAccounts] = [runningOtherRules(fleet, id), oddOnes(gateways, id, (gateway) => gateway.accounts_digest)];
  const rows = gateways.map((gateway) => {
    const { version, started, rules_digest, accounts_digest, last_reload_error, accounts_error } = gateway;
    const faults = [
      otherRules.includes(gateway) && "other rules",
      last_reload_error && "reload failed",
      otherAccounts.includes(gateway) && "other accounts",
      accounts_error && "accounts not loaded",
    ].flatMap((text) => (text ? [tag("bad", text)] : []));
    const name = element("span", "named", visible(nameOf(gateway, fleet)), gateway.id === id && element("span", "faint", "this one"));
    const digests = [rules_digest, accounts_digest].map((digest) => digest && clientText(digest.slice(0, 8)));
    return { key: gateway.id, cells: [name, visible(version), ago(Date.parse(started), time), ...digests, element("span", "named", ...(faults.length ? faults : ["well"]))] };
  });
  const errors = gateways.flatMap((gateway) =>
    [gateway.last_reload_error, gateway.accounts_error].map((error) => error && notice("bad", visible(nameOf(gateway, fleet)), element("pre", { tabindex: 0 }, error))),
  );
  return page(
    { title: "Gateways", about: ["Gateways with equal rules have equal digests. One that was killed is listed for ten more seconds."] },
    card(
      { id: "gateways", title: "Running", scope: partial ? "this gateway only, since Redis is down" : store.redis ? "on this Redis" : "no Redis, so no others are known" },
      table(COLUMNS, rows),
      silent > 0 && footnote(`Not listed: ${counted(silent, "gateway")} that told nothing, as those of an earlier release do.`),
    ),
    ...errors,
  );
}
