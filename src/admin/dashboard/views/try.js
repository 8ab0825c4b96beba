// What a request would meet. Its headers may hold keys, so the form stays out of the address.

import * as api from "../api.js";
import { element, submitted } from "../dom.js";
import { allowance, amount, duration, visible } from "../format.js";
import { card, facts, notice, page, table, tag } from "../parts/layout.js";
import { clientLink, counterLink, ruleLink } from "../parts/links.js";
import { refresh } from "../route.js";

/** What becomes of a request that is not refused. */
const PASSES = new Map([
  ["limit", "Passes now, since every limit below has room"],
  ["pass", "Passes, as no limit applies"],
  ["exempt", "Exempt from every limit"],
  ["usage_endpoint", "The gateway answers with the caller's usage"],
  ["preflight", "204: the gateway answers this CORS preflight itself"],
]);
const LABELS = new Map([["ip", "The address"], ["method", "The method"], ["headers", "The headers"], ["descriptors", "The descriptors"]]);
const MOST_ROWS = 200;

/**
 * The last request that was tried. It is asked about again with each refresh, since counters move.
 * @type {Record<string, string> | undefined}
 */
let tried;

/** @param {import("../route.js").Context} context */
export async function tryView({ rules }) {
  const answer = tried && (await explain(tried));
  const hasDomains = [...rules.values()].some(({ match }) => match?.some((tests) => "domain" in tests));
  return page(
    { title: "Try a request", about: ["See what this gateway would answer now, and which rules the request would meet. Nothing is sent to an upstream, and nothing is counted."] },
    element(
      "div",
      "pair uneven",
      card({ id: "request", title: "Request" }, form(hasDomains)),
      element("div", { id: "explanation", class: "stack" }, ...(typeof answer === "string" ? [notice("warning", answer)] : answer ? result(answer, rules) : [])),
    ),
  );
}

/** @param {Record<string, string>} fields */
async function explain({ method, url, ip, headers = "", body, domain, descriptors = "" }) {
  const lines = (/** @type {string} */ text) => text.split("\n").map((line) => line.trim()).filter(Boolean);
  const request = { method: method?.toUpperCase() || null, url: url || "/", ip: ip || null, headers: lines(headers), body };
  try {
    return await api.explain({ ...(domain ? { domain, descriptors: lines(descriptors) } : request), live: true });
  } catch (error) {
    if (error instanceof api.Problem && error.status !== 401) return error.message.replace(/^\w+(?= must be)/, (name) => LABELS.get(name) ?? name);
    throw error;
  }
}

/** @param {boolean} hasDomains */
function form(hasDomains) {
  const line = (/** @type {string} */ label, /** @type {string} */ name, /** @type {string} */ placeholder) =>
    element("label", "", label, element("input", { name, placeholder, value: tried?.[name] }));
  const lines = (/** @type {string} */ label, /** @type {string} */ name, /** @type {string} */ placeholder) =>
    element("label", "", label, element("textarea", { name, placeholder, rows: 3 }, tried?.[name]));
  const onsubmit = (/** @type {Event} */ event) => {
    const read = submitted(event);
    const names = ["method", "url", "ip", "headers", "body", "domain", "descriptors"];
    tried = Object.fromEntries(names.map((name) => [name, read(name)]));
    refresh();
  };
  return element(
    "form",
    { class: "fields", autocomplete: "off", autocapitalize: "off", spellcheck: "false", onsubmit },
    element("div", "request-line", line("Method", "method", "GET"), line("URL or path", "url", "https://api.example.com/search")),
    line("From address", "ip", "127.0.0.1"),
    lines("Headers, one on each line", "headers", "x-api-key: k-42"),
    lines("Body, for rules that read it", "body", ""),
    hasDomains && line("Or a domain, in place of a request", "domain", ""),
    hasDomains && lines("Its descriptors, one on each line", "descriptors", "kind=marketing"),
    element("button", "primary", "Explain"),
  );
}

/**
 * @param {api.Explained} answer
 * @param {Map<string, api.Rule>} rules
 */
function result({ explanation, text, warning, status, rule, detail, retry_after }, rules) {
  const { action, ip, user, account, upstream } = explanation;
  const refusal = [visible(detail ?? ""), retry_after !== null && ` It is told to retry in ${duration(retry_after)}.`];
  const outcome = status < 400 ? notice("good", PASSES.get(action) ?? "Passes") : notice("bad", `${status}: refused${rule ? ` by ${rule}` : ""}`, ...refusal);
  const charged = (/** @type {string} */ name, /** @type {Partial<api.Charge>} */ { key, id = "", limit, cost = 0, unit }) =>
    element("p", "", `${allowance({ limit })}, at a cost of ${amount(cost, unit)}, for `, counterLink(rules.get(name)?.key ?? [], key, id));
  const findings = explanation.rules.toSorted((a, b) => Number(b.applies) - Number(a.applies)).slice(0, MOST_ROWS);
  const rows = findings.map((finding) => {
    const { name, applies, shadow, reason, id, also } = finding;
    const said = id ? [charged(name, finding), also && charged(name, also)] : [visible(reason ?? finding.action)];
    const verdict = applies ? tag(shadow ? "shadow" : "passed", shadow ? "shadow" : "yes") : element("span", "faint", "no");
    return { key: name, cells: [ruleLink(name), verdict, element("div", applies ? "" : "faint", ...said)] };
  });
  return [
    outcome,
    warning && notice("warning", warning),
    card(
      { id: "findings", title: "What it meets", scope: "this gateway's rules" },
      facts([
        ["address", ip && clientLink("ip", ip)],
        ["user", user && clientLink("user", user)],
        ["account", account && clientLink("account", account)],
        ["upstream", upstream],
      ]),
      table([{ name: "Rule", class: "lead" }, { name: "Applies" }, { name: "Detail", class: "wide" }], rows),
      element("details", "", element("summary", "", "As penstock explain prints it"), element("pre", { tabindex: 0 }, text)),
    ),
  ];
}
