// Whether a client is being refused, and why. The gateway has asked the store; this only finds the words.

import { element } from "../dom.js";
import { ago, amount, condition, duration, inCredits, listed, visible } from "../format.js";
import { whileRedisIsDown } from "./fleet.js";
import { notice } from "./layout.js";

/** @import {Client, Counter, Refusal} from "../api.js" */
/** @import {Context} from "../route.js" */

/** @param {string} text */
const line = (text) => element("p", "", text);

/**
 * Whether all that was given is a trace of a client, and nothing is known by that trace.
 * @param {Client} client
 */
export const isUntraceable = ({ is_known, counters, value }) => !is_known && !counters?.some(({ is_own }) => is_own) && /^sha256:|…$/.test(value);

/**
 * @param {Context} context
 * @param {Client} client
 * @param {boolean} lacksKey whether it is an account of the database, with no key that works and no members
 */
export function verdict(context, client, lacksKey) {
  const { status, rules } = context;
  const { bans: [ban], blocked_by, counters, field, value } = client;
  const refusals = client.refusals.filter(({ shadow }) => !shadow);
  const [latest] = refusals;
  const last = latest && line(`It was last refused${latest.rule ? ` by ${latest.rule}` : ""} ${when(context, latest)}`);

  if (ban) return notice("bad", "Refused: banned by hand", line(`The ban ends in ${duration(ban.banned_for)}.`), last);
  if (blocked_by.length) return notice("bad", `Refused by ${listed(blocked_by)}`, line("All of its requests are blocked."), last);
  if (!counters) return notice("warning", "Its counters can't be read", line(`They are in Redis, which is unavailable. ${whileRedisIsDown(status.store, rules)}`), last);

  // Everyone's counter, or a limit of 0, may be for requests that this client never makes.
  const mayMeet = (/** @type {string} */ rule) => !(rules.get(rule)?.match || rules.get(rule)?.unless) || refusals.some((refusal) => refusal.rule === rule);
  const stopsIt = (/** @type {Counter} */ { rule, is_own, key, tiers }) =>
    is_own ? !latest || mayMeet(rule) || tiers.some(({ limit }) => limit > 0) : key === "global" && mayMeet(rule);
  const refusing = counters.filter((counter) => counter.refusing && stopsIt(counter));
  const names = (/** @type {Counter[]} */ some) => listed(some.map(({ rule }) => rule));
  const causes = (/** @type {Counter[]} */ some) => some.map((counter) => line(cause(context, client, counter)));
  if (refusing.length) return notice("bad", `Refused by ${names(refusing)}`, ...causes(refusing), last);

  const partly = counters.filter((counter) => counter.refusing_some_keys && counter.is_own);
  const whichKey = line("Its keys have different limits. Search for a key to see where that one stands.");
  if (partly.length) return notice("warning", `Some of its keys are refused by ${names(partly)}`, ...causes(partly), whichKey, last);
  if (isUntraceable(client)) {
    const why = "This is only a fingerprint or the start of a value. It finds clients that were busy or refused lately, and this one was not.";
    return notice("neutral", "This client can't be looked up", `${why} Search for the whole value, or for the ID in the access log.`);
  }

  const counter = counters.find(({ rule, id }) => rule === latest?.rule && id === latest.id);
  const [beyond, ...others] = counters.flatMap(beyondItsLimit);
  if (beyond && (!latest || counter?.is_own)) return notice("warning", beyond.title, ...[beyond, ...others].map(({ text }) => line(text)), last);
  if (latest) {
    const title = latest.upstream ? `Was shed by ${latest.upstream}` : `Was refused${latest.rule ? ` by ${latest.rule}` : ""}`;
    return notice("warning", title, line(`That was ${when(context, latest)}`), line(since(context, latest, counter)));
  }

  if (client.lookup_failed) return notice("warning", "Its account can't be read", "The look-up service or the database gave no answer, so its limits may be others than those below.");
  if (field === "account" && status.has_accounts && !client.account && !value.startsWith("sha256:")) return notice("neutral", "There is no such account");
  if (lacksKey) return notice("warning", "It has no key that works", "A caller with an expired or revoked key is not known as this account. Search for its address to see its refusals.");
  const everyones = counters.filter((it) => it.refusing);
  if (everyones.length) return notice("warning", `Some requests would be refused by ${names(everyones)}`, ...causes(everyones));
  const unheard = status.fleet.silent > 0 && " Gateways of an earlier release don't tell whom they refuse.";
  return notice(unheard ? "neutral" : "good", "Not being refused", "No refusal of it is known from the last day, no limit below is used up, and there is no ban.", unheard);
}

/**
 * @param {Context} context
 * @param {Refusal} refusal
 */
function when({ status }, { time, gateway, request, reason }) {
  return `${ago(time, status.time)}${status.store.redis ? ` at ${visible(gateway)}` : ""}, for ${visible(request)}. ${visible(reason)}`;
}

/**
 * What is known of a past refusal's cause now.
 * @param {Context} context
 * @param {Refusal} refusal
 * @param {Counter | undefined} counter
 */
function since({ status, rules }, { rule: name, key, gateway }, counter) {
  if (!name) return "";
  const rule = rules.get(name);
  const [there, here] = [status.fleet.gateways.find((it) => it.name === gateway), status.fleet.gateways.find((it) => it.id === status.id)];
  if (there && there.rules_digest !== here?.rules_digest) return "That gateway runs other rules than this one, so it may still be refused there.";
  if (!rule || rule.shadow) return rule ? "That rule is in shadow now." : "That rule is gone.";
  if (rule.action === "block") return `The rule still blocks requests${rule.match ? ` where ${condition(rule.match)}` : ""}.`;
  if (!counter) return "";
  if (rule.scope && there !== here) return "Each gateway counts that limit by itself, and only that one knows what is left.";
  if (counter.refusing) return `The counter of ${visible(key ?? "")} is still used up. That stops this client only while it calls from there or in that way.`;
  return rule.limit_from && !counter.limit_is_certain ? "Its limit comes with each request, so it may still be refused." : "That limit has room again.";
}

/**
 * Why a client still passes under a rule whose limit it has used up.
 * @param {Counter} counter
 */
function beyondItsLimit({ rule, shadow, is_own, has_overage, tiers: [tier, ...others] }) {
  if (shadow || !is_own || !tier || tier.refuses || others.length > 0 || tier.remaining > tier.credits) return [];
  const usage = `It has used ${amount(tier.used, tier.unit)} of ${amount(tier.limit, tier.unit)} under ${rule}`;
  if (tier.credits > 0) return [{ title: "Passing on credits", text: `${usage}, and has ${inCredits(tier.credits, tier.unit)} left.` }];
  return has_overage ? [{ title: "Passing as overage", text: `${usage}. What it uses beyond that is overage.` }] : [];
}

/**
 * @param {Context} context
 * @param {Client} client
 * @param {Counter} counter
 */
function cause({ rules }, client, { rule, key, tiers }) {
  const refusing = tiers.filter(({ refuses }) => refuses);
  const tier = refusing.find((it) => it.last_refused) ?? refusing[0];
  if (!tier) return "";
  const { used, limit, remaining, cost, reset, banned_for, unit, override } = tier;
  const conditions = [rules.get(rule)?.match, override === null ? undefined : rules.get(rule)?.overrides?.[override]?.when];
  const where = conditions.flatMap((it) => (it ? [condition(it)] : [])).join(", and ");
  const [who, scope] = [key === "global" ? "Everyone together" : key && key !== client.value ? visible(key) : "It", where && ` That limit is for requests where ${where}.`];
  if (banned_for) return `${who} went over the limit of ${rule}, and is banned for ${duration(banned_for)} more.${scope}`;
  if (limit === 0 && remaining === 0) return `The limit under ${rule} is 0, and there are no credits.${scope}`;
  const usage = `${who} has used ${amount(used, unit)} of ${amount(limit, unit)} under ${rule}${reset ? `, which resets in ${duration(reset)}` : ""}.`;
  return `${usage}${remaining > 0 ? ` That leaves ${amount(remaining, unit)}, and the refused request cost ${amount(cost, unit)}.` : ""}${scope}`;
}
