// The frames that every view is made of.

import { element } from "../dom.js";
import { following, varied } from "../route.js";

/** @import {Child} from "../dom.js" */
/** @import {Status} from "../api.js" */

/**
 * @param {{title: string, kind?: string, heading?: Child, about?: Child[], action?: Child}} head
 * @param {...Child} content
 */
export function page({ title, kind, heading = title, about = [], action }, ...content) {
  const names = element("div", "", kind && element("p", "kind", kind), element("h1", "", heading), element("div", "about", ...about));
  const attributes = { class: "page", "data-key": `${kind} ${title}`, "data-title": title };
  return element("div", attributes, element("div", "page-head", names, action), ...content);
}

/**
 * @param {{id: string, title: string, scope?: string, tools?: Child}} head `scope` says whose numbers these are
 * @param {...Child} content
 */
export function card({ id, title, scope, tools }, ...content) {
  const heading = element("h2", { id: `${id}-title` }, title);
  const head = element("div", "card-head", heading, scope && element("span", "scope", scope), tools);
  return element("section", { id, class: "card", "data-key": id, "aria-labelledby": `${id}-title` }, head, ...content);
}

/**
 * The scope of numbers that come from the store.
 * @param {Status} status
 */
export const storeScope = ({ store }) => (store.redis ? "all gateways" : "this gateway");

/**
 * @param {"good" | "warning" | "bad" | "neutral"} tone
 * @param {Child} title
 * @param {...Child} detail
 */
export function notice(tone, title, ...detail) {
  return element("div", `notice ${tone}`, element("strong", "", title), detail.some(Boolean) && element("div", "", ...detail));
}

/** @param {string} text */
export const empty = (text) => element("p", "empty", text);

/**
 * @param {string} tone
 * @param {string} text
 */
export const tag = (tone, text) => element("span", `tag ${tone}`, text);

/**
 * @param {string} text
 * @param {string} action names it for styles and tests
 * @param {() => void} onclick
 */
export const button = (text, action, onclick) => element("button", { type: "button", "data-action": action, "data-key": action, onclick }, text);

/**
 * @param {number} share from 0 to 1
 * @param {string} tone
 */
export function bar(share, tone) {
  const filled = element("div", "");
  filled.style.width = `${Math.min(share || 0, 1) * 100}%`;
  return element("div", `bar ${tone}`, filled);
}

/**
 * Links that set one parameter of the view.
 * @param {string} label
 * @param {string} name
 * @param {Record<string, string>} options texts by value
 * @param {string} chosen
 */
export function choices(label, name, options, chosen) {
  const link = (/** @type {[string, string]} */ [value, text]) =>
    element("a", { href: varied({ [name]: value }), "aria-current": value === chosen && "true" }, text);
  return element("div", { class: "choices", role: "group", "aria-label": label }, ...Object.entries(options).map(link));
}

/**
 * The parameter's value if it is among the options, and else the first of them.
 * @param {Record<string, string>} options
 * @param {string | undefined} value
 */
export const oneOf = (options, value) => Object.keys(options).find((it) => it === value) ?? Object.keys(options)[0] ?? "";

/**
 * On a narrow screen each row becomes a block, in which each cell carries its column's name.
 * @param {{name: string, class?: string}[]} columns
 * @param {{key: string, cells: Child[]}[]} rows
 */
export function table(columns, rows) {
  const cell = (/** @type {Child} */ content, /** @type {number} */ at) =>
    element("td", { class: columns[at]?.class, "data-label": columns[at]?.name }, content);
  const head = element("tr", "", ...columns.map((column) => element("th", column.class ?? "", column.name)));
  const body = rows.map(({ key, cells }) => element("tr", { "data-key": key }, ...cells.map(cell)));
  return element("div", "table", element("table", "", element("thead", "", head), element("tbody", "", ...body)));
}

/**
 * A box that filters a list as it is typed into. The list goes back to its first page.
 * @param {string} id
 * @param {string} label
 * @param {string} value
 */
export const filterBox = (id, label, value) =>
  element("input", { id, type: "search", value, placeholder: label, "aria-label": label, ...following("filter", { page: "" }) });

/** @param {...Child} controls */
export const buttons = (...controls) => element("div", "buttons", ...controls);

/**
 * @param {string} text
 * @param {Record<string, string>} changes to the view's parameters
 */
export const more = (text, changes) => element("a", { class: "more", href: varied(changes) }, text);

/** @param {[string, Child][]} pairs those without a value are left out */
export function facts(pairs) {
  const pair = (/** @type {[string, Child]} */ [name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  return element("dl", "facts", ...pairs.filter(([, value]) => value).map(pair));
}

/** @param {string} text a note below a list */
export const footnote = (text) => element("p", "footnote", text);
