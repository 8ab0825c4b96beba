// Numbers, times and rules, as people read them.

/** @import {Allowance, Change, Condition, Unit} from "./api.js" */

/** @param {number} value */
export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Cents are enough, but for what is less than a dollar.
 * @param {number} millionths
 */
export const dollars = (millionths) =>
  (millionths / 1e6).toLocaleString("en", { style: "currency", currency: "USD", maximumFractionDigits: Math.abs(millionths) < 1e6 ? 6 : 2 });

/**
 * What a rule counts.
 * @param {number} value
 * @param {Unit} unit
 */
export const amount = (value, unit) => (unit ? dollars(value) : number(value));

/**
 * @param {number} value
 * @param {Unit} unit
 */
export const inCredits = (value, unit) => (unit ? `${dollars(value)} in credits` : counted(value, "credit"));

/**
 * @param {number} part
 * @param {number} whole
 */
export const percent = (part, whole) => `${number(whole > 0 ? (100 * part) / whole : 0)}%`;

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 120) return `${seconds}\u00a0s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)}\u00a0min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)}\u00a0h` : `${Math.round(seconds / 86400)}\u00a0days`;
}

/**
 * Both times are the gateway's, whose clock may differ from the browser's.
 * @param {number} time
 * @param {number} now
 */
export const ago = (time, now) => (now - time < 2000 ? "just now" : `${duration(Math.floor((now - time) / 1000))} ago`);

/** @param {number} time */
export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

/** @param {string} time in RFC 3339 */
export const moment = (time) => new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

/** Joiners and tags belong to emoji and to some scripts. After plain ASCII they can only be hiding. */
const HIDDEN = /(?<=\P{ASCII})([\u{e0020}-\u{e007f}]|\u200c|\u200d)|[\p{Cc}\p{Cf}]/gu;

/**
 * Spells out characters that would be invisible, or would reorder the text around them.
 * @param {string} text
 */
export const visible = (text) => text.replace(HIDDEN, (it, joiner) => joiner ?? `\\u{${it.codePointAt(0)?.toString(16)}}`);

/** @param {Allowance} tier */
export function allowance({ limit, concurrency }) {
  if (concurrency !== undefined) return `${number(concurrency)} at once`;
  return limit?.replace(/^\d+/, (count) => number(Number(count)));
}

/** @param {Change} override */
export const change = ({ limit, times }) => (limit === null ? `${times} times the usual` : visible(limit));

/** @param {string[]} names */
export const listed = (names) => new Intl.ListFormat("en").format([...new Set(names)].map(visible));

/** @param {Condition} alternatives */
export function condition(alternatives) {
  const test = (/** @type {[string, string[]]} */ [field, patterns]) =>
    String(patterns) === "*" ? `${field} is present` : `${field} is ${patterns.join(" or ")}`;
  return alternatives.map((tests) => Object.entries(tests).map(test).join(" and ")).join("; or ");
}

const FIELD_NAMES = new Map([["ip", "Address"], ["user", "User"], ["account", "Account"], ["id", "Client ID"]]);

/** @param {string} field */
export const fieldName = (field) => FIELD_NAMES.get(field) ?? field;
