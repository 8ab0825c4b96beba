// Making and lifting bans.

import * as api from "../api.js";
import { Objection, ask, labelled, reasonField, selection, unlessGone } from "../dialog.js";
import { element } from "../dom.js";
import { duration, fieldName, visible } from "../format.js";
import { questionFor } from "../search.js";

/** By their seconds. */
const LENGTHS = { 900: "15 minutes", 3600: "1 hour", 86400: "24 hours", 604800: "7 days", 2592000: "30 days", 31536000: "1 year" };
export const BANNABLE = ["ip", "user", "account"];

/**
 * @param {api.Status} status
 * @param {{field: string, value: string}} [client] without it, the form asks whom to ban
 */
export function banClient({ has_accounts }, client) {
  const known = client && knownValue(client);
  const kinds = Object.fromEntries(BANNABLE.filter((field) => has_accounts || field !== "account").map((field) => [field, fieldName(field)]));
  const valueLabel = client ? "Its whole value, which this page does not have" : "Value";
  const value = element("input", { name: "value", required: true, spellcheck: "false" });
  const fields = [
    !client && labelled("Kind", selection("field", kinds, "ip")),
    !known && labelled(valueLabel, value, "Write an address or a range, as in 192.0.2.7 or 2001:db8::/32."),
    labelled("For", selection("for", LENGTHS, "3600")),
    reasonField("Reason, which the client never sees"),
  ];
  const members = client?.field === "account" ? " A team's members are not banned with it." : "";
  const detail = `Every gateway will answer ${client ? visible(client.value) : "it"} with 403, whatever the rules say.${members}`;
  let warned = "";
  ask({ title: `Ban ${client ? "this" : "a"} client?`, detail, verb: "Ban", tone: "danger" }, fields, async (read) => {
    const [field, text, seconds] = [client?.field ?? read("field"), known || read("value"), Number(read("for"))];
    const found = await whom(field, text, Boolean(known));
    const current = found?.bans.find((ban) => ban.field === found.field && ban.value === found.value);
    if (current && current.banned_for > seconds && warned !== `${text} ${seconds}`) {
      warned = `${text} ${seconds}`;
      throw new Objection(`It is banned for ${duration(current.banned_for)} already. Press Ban again to cut that to ${duration(seconds)}.`);
    }
    const ban = await api.ban({ field, value: text, for: seconds, reason: read("reason") || null });
    const before = current ? ` That replaces a ban with ${duration(current.banned_for)} left.` : "";
    return `Banned ${visible(ban.value ?? "")} for ${duration(ban.banned_for)}.${before}`;
  });
}

/**
 * What is typed as an account may be an API key. It must lead to an account, or the ban would stop nobody and show the key.
 * @param {string} field
 * @param {string} text
 * @param {boolean} isKnown
 */
async function whom(field, text, isKnown) {
  if (field !== "account" || isKnown) return (await api.search({ field, text }).catch(() => undefined))?.clients[0];
  const account = (await api.search({ text })).clients.find((client) => client.account);
  if (!account) throw new Objection("No account has that name or that key.");
  return account;
}

/**
 * A ban needs the value itself, and neither its fingerprint nor its start.
 * @param {{field: string, value: string}} client
 */
function knownValue({ field, value }) {
  const isWhole = (/** @type {string} */ text) => !text.startsWith("sha256:") && !text.endsWith("…");
  const question = questionFor(field, value);
  return [value, ...(question.field === field ? [question.text] : [])].find(isWhole);
}

/** @param {api.Ban} ban */
export function liftBan({ field, value, rule, id = "" }) {
  const name = visible(value ?? id);
  const detail = rule ? `The ban of ${rule} on ${name} ends, and its counter there starts afresh.` : `This ban on ${name} ends.`;
  ask({ title: "Lift this ban?", detail: `${detail} Any other stays.`, verb: "Lift ban", tone: "primary" }, [], async () => {
    await unlessGone(rule ? api.reset({ rule, id }) : api.liftBan({ field, value: value ?? "" }), "That ban");
    const asked = BANNABLE.includes(field) && value ? { field, text: value } : { field: "id", text: id };
    const [client] = (await api.search(asked).catch(() => undefined))?.clients ?? [];
    const byRules = (client?.counters ?? []).flatMap(({ shadow, tiers }) => (shadow ? [] : tiers));
    const longest = Math.max(0, ...[...(client?.bans ?? []), ...byRules].map((ban) => ban.banned_for));
    return `Lifted the ban on ${name}.${longest ? ` Another still refuses it, for ${duration(longest)}.` : ""}`;
  });
}
