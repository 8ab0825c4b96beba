// Where a client stands under each rule that counts it.

import { addCredits, changeLimit, endOverride, resetCounter } from "../actions/limits.js";
import { element } from "../dom.js";
import { allowance, amount, change, condition, duration, inCredits, visible } from "../format.js";
import { bar, button, buttons, card, empty, footnote, storeScope, tag } from "./layout.js";
import { clientText, ruleLink } from "./links.js";

/** @import {Client, ClientOverride, Counter, Rule, Tier} from "../api.js" */
/** @import {Context} from "../route.js" */

/**
 * @param {Context} context
 * @param {Client} client
 * @param {Counter[]} counters
 */
export function countersCard(context, client, counters) {
  const rows = counters.map((counter) => row(context, client, counter));
  const isUnlisted = (/** @type {Rule} */ { name, key = [] }) =>
    key.length > 1 && key.includes(client.field) && !counters.some(({ rule }) => rule === name);
  const unlisted = [...context.rules.values()].filter(isUnlisted).map(({ name, key }) => `${name} (by ${key?.join(", ")})`);
  return card(
    { id: "limits", title: "Limits", scope: storeScope(context.status) },
    rows.length ? element("ol", "rows", ...rows) : empty("No rule is counting this client."),
    unlisted.length > 0 &&
      footnote(`These rules count by several fields, and show here once the client is busy or refused: ${unlisted.join(", ")}.`),
  );
}

/**
 * @param {Context} context
 * @param {Client} client
 * @param {Counter} counter
 */
function row({ status, rules }, client, counter) {
  const { rule: name, id, key, shadow, is_own, refusing, refusing_some_keys, tiers, overridden } = counter;
  const rule = rules.get(name);
  const target = rule && { rule, id, name: key ?? client.value, isShared: !is_own, account: client.account?.id };
  const controls = [
    overridden && button("End override", "end-override", () => endOverride(overridden)),
    ...(target && tiers.length
      ? [
          button("Change limit", "override", () => changeLimit(target, overridden)),
          rule.concurrency === undefined && !rule.scope && button("Add credits", "credits", () => addCredits(target)),
          button("Reset", "reset", () => resetCounter(target)),
        ]
      : []),
  ];
  const tags = [
    refusing && tag("bad", is_own ? "refusing" : "used up"),
    refusing_some_keys && tag("bad", "refusing some keys"),
    !is_own && tag("", "shared"),
    shadow && tag("shadow", "shadow"),
    rule?.scope && tag("", "this gateway's"),
  ];
  return element(
    "li",
    { class: "counter", "data-key": `${name} ${id}`, "data-rule": name },
    element(
      "div",
      "",
      element("div", "named", ruleLink(name), ...tags),
      element("div", "faint", `by ${rule?.key?.join(", ")} `, key !== null && key !== client.value && key !== "global" && clientText(key)),
    ),
    element("div", "tiers", ...tiers.map((tier) => standing(rule, counter, tier)), caveat(rule, counter), overridden && changed(overridden)),
    buttons(...(status.may_change ? controls : [])),
  );
}

/**
 * @param {Rule | undefined} rule
 * @param {Counter} counter
 * @param {Tier} tier
 */
function standing(rule, { shadow, has_overage, tiers }, { override, last_refused, refuses, used, limit, remaining, reset, credits, debt, banned_for, unit }) {
  const chosen = override === null ? undefined : rule?.overrides?.[override];
  const when = chosen ? `if ${condition(chosen.when)}` : tiers.length > 1 && "by default";
  const contract = rule?.limit_from && `${rule.limit_from}, or else`;
  const terms = [contract, allowance(chosen ?? rule ?? {}), when].filter(Boolean).join(" ");
  const notes = [
    banned_for > 0 && `banned for ${duration(banned_for)}`,
    reset > 0 && `resets in ${duration(reset)}`,
    has_overage && used > limit && `${amount(used - limit, unit)} as overage`,
    credits > 0 && inCredits(credits, unit),
    debt > 0 && `owes ${inCredits(debt, unit)}`,
    last_refused && tiers.length > 1 && "last refused in this tier",
  ];
  const isOut = remaining === 0 || banned_for > 0;
  const tone = shadow ? "shadow" : refuses ? "bad" : remaining < limit / 5 ? "warning" : "passed";
  const usage = element("span", "", element("strong", "", amount(used, unit)), ` of ${amount(limit, unit)} used, ${amount(remaining, unit)} left`);
  return element(
    "div",
    "tier",
    element("div", "", usage, element("span", "", notes.filter(Boolean).join(" · "))),
    bar(isOut ? 1 : used / limit, tone),
    element("div", "faint", terms),
  );
}

/** @param {ClientOverride} override */
function changed(override) {
  const { in_force, ends_in, reason } = override;
  const state = in_force ? tag("passed", "override in force") : tag("bad", "override no longer fits the rule");
  return element("p", "named overridden", state, `The limit is ${change(override)} for ${duration(ends_in)} more.`, reason && element("span", "faint", visible(reason)));
}

/**
 * What the figures leave out.
 * @param {Rule | undefined} rule
 * @param {Counter} counter
 */
function caveat(rule, { limit_is_certain, tiers }) {
  if (limit_is_certain) return tiers.length === 0 && element("p", "", "This client has no limit here.");
  const unlimited = (rule?.overrides ?? []).filter(({ limit }) => limit === "unlimited");
  const notes = [
    ...unlimited.map(({ when }) => `There is no limit if ${condition(when)}.`),
    rule?.resets_on && "The window may begin on the client's own billing day.",
  ];
  return element("p", "faint", notes.filter(Boolean).join(" "));
}
