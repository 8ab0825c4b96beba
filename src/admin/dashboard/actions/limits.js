// What an operator can do to one counter: reset it, add credits, and change its limit for a while.

import * as api from "../api.js";
import { Objection, ask, expiryField, labelled, reasonField, selection, unlessGone } from "../dialog.js";
import { element } from "../dom.js";
import { change, duration, inCredits, visible } from "../format.js";

const LENGTHS = { "15m": "15 minutes", "1h": "1 hour", "2h": "2 hours", "24h": "24 hours", "7d": "7 days", "30d": "30 days" };

/**
 * @typedef {object} Target A counter.
 * @property {api.Rule} rule
 * @property {string} id
 * @property {string} name Its key.
 * @property {boolean} isShared Whether others than the client in view count on it.
 * @property {string} [account]
 */

/** @param {Target} target */
function whose({ rule, name, isShared }) {
  if (String(rule.key) === "global") return { name: "everyone", caution: " This one counter is everyone's." };
  return { name: visible(name), caution: isShared ? " That is for all who share this counter." : "" };
}

/** @param {Target} target */
export function resetCounter(target) {
  const [{ rule, id, account }, { name, caution }] = [target, whose(target)];
  const where = rule.scope === "gateway" ? ", at this gateway alone" : "";
  const detail = `Usage under ${rule.name} starts afresh for ${name}${where}, and any ban by that rule ends. Credits stay.${caution}`;
  ask({ title: "Reset this counter?", detail, verb: "Reset", tone: "danger" }, [], async () => {
    await api.reset({ rule: rule.name, id, ...(account && { account }) });
    return `Reset ${name} under ${rule.name}${where}.`;
  });
}

/** @param {Target} target */
export function addCredits(target) {
  const [{ rule: { name: rule, unit }, id }, { name, caution }] = [target, whose(target)];
  // One ID for every attempt, so that trying again after a lost answer adds nothing twice.
  const grant = `dashboard-${crypto.getRandomValues(new BigUint64Array(1))[0]?.toString(16)}`;
  const detail = `They are for ${name}, once the limit of ${rule} is used up. A negative amount takes credits back.${caution}`;
  const amountField = element("input", { name: "amount", type: "number", step: unit ? "any" : 1, required: true });
  const fields = [
    labelled(unit ? "Amount, in dollars" : "Amount", amountField, `Write an amount other than 0, up to ${unit ? "$1,000,000" : "a trillion"}.`),
    expiryField(),
    reasonField("Reason, for the ledger (optional)"),
  ];
  ask({ title: "Add credits?", detail, verb: "Add credits", tone: "primary" }, fields, async (read) => {
    const amount = Math.round(Number(read("amount")) * (unit ? 1e6 : 1));
    if (amount < 0 && read("expires")) throw new Objection("Credits that are taken back have no expiry. Leave that empty.");
    const body = { rule, client: id, amount, expires: read("expires") || null, reason: read("reason") || null, id: grant };
    const { credits, debt, amount: changed, applied, warning = "" } = await api.addCredits(body);
    const done = `${amount > 0 ? "Added" : "Took back"} ${inCredits(Math.abs(changed), unit)}${changed === amount ? "" : ", which was all there was"}.`;
    const now = `${name} ${debt > 0 ? "still owes" : "has"} ${inCredits(credits + debt, unit)} under ${rule}.`;
    return `${applied ? done : "An earlier attempt had gone through."} ${now} ${warning}`;
  });
}

/**
 * @param {Target} target
 * @param {api.ClientOverride | null} current
 */
export function changeLimit(target, current) {
  const [{ rule, id }, { name, caution }] = [target, whose(target)];
  const replaces = current ? ` This replaces the change to ${change(current)}.` : "";
  const ban = rule.ban ? " While it has a limit, a ban by that rule stays until you reset the counter." : "";
  const detail = `Every gateway gives ${name} another limit under ${rule.name}, which ends by itself.${replaces}${ban}${caution}`;
  const example = rule.concurrency === undefined ? rule.limit : String(rule.concurrency);
  const fields = [
    labelled("Multiply it by", element("input", { name: "times", type: "number", step: "any", value: 2 }), "Multiply by a number above 0."),
    labelled("Or, in place of that, set it to", element("input", { name: "limit", placeholder: `such as ${example}, or unlimited`, maxlength: 100 })),
    labelled("For", selection("for", LENGTHS, "2h")),
    reasonField("Reason (optional)"),
  ];
  ask({ title: "Change this limit?", detail, verb: "Change limit", tone: "primary" }, fields, async (read) => {
    const how = read("limit") ? { limit: read("limit") } : { times: Number(read("times")) };
    const made = await api.override({ rule: rule.name, id, ...how, for: read("for"), reason: read("reason") || null });
    return `The limit of ${name} under ${rule.name} is ${change(made)} for ${duration(made.ends_in)}.`;
  });
}

/** @param {api.ClientOverride} override */
export function endOverride({ rule, id, key }) {
  const name = visible(key ?? id);
  const detail = `${name} goes back to its usual limit under ${rule}. What it has used stays counted.`;
  ask({ title: "End this override?", detail, verb: "End override", tone: "primary" }, [], async () => {
    await unlessGone(api.endOverride({ rule, id }), "That override");
    return `Ended the override for ${name} under ${rule}.`;
  });
}
