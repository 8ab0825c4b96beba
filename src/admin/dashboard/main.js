// Keeps the view that the address names up to date.

import * as api from "./api.js";
import { byId } from "./dom.js";
import { showHealth, showLost } from "./health.js";
import { page, notice } from "./parts/layout.js";
import { patch } from "./patch.js";
import { address, current } from "./route.js";
import { restoreScroll } from "./scroll.js";
import { enableSearch } from "./search.js";
import { askForToken } from "./sign-in.js";
import { accountsView } from "./views/accounts.js";
import { bansView } from "./views/bans.js";
import { clientView } from "./views/client.js";
import { gatewaysView } from "./views/gateways.js";
import { overridesView } from "./views/overrides.js";
import { overview } from "./views/overview.js";
import { ruleView } from "./views/rule.js";
import { rulesView } from "./views/rules.js";
import { spendingView } from "./views/spending.js";
import { tryView } from "./views/try.js";
import { upstreamView, upstreamsView } from "./views/upstreams.js";

const POLL_MS = 2000;

/** @type {Map<string, (context: import("./route.js").Context) => HTMLElement | Promise<HTMLElement>>} */
const VIEWS = new Map(
  Object.entries({
    "": overview,
    accounts: accountsView,
    bans: bansView,
    client: clientView,
    gateways: gatewaysView,
    overrides: overridesView,
    rule: ruleView,
    rules: rulesView,
    spending: spendingView,
    try: tryView,
    upstream: upstreamView,
    upstreams: upstreamsView,
  }),
);

const main = byId("view", HTMLElement);
const sections = byId("sections", HTMLElement);

/**
 * Rules are fetched again after a reload, and when another process answers.
 * @type {{edition: string, rules: Map<string, api.Rule>} | null}
 */
let known = null;
/** Numbers the updates, so that a slow one never overwrites a later one. */
let latest = 0;
let timer = 0;
/** While a button or a link is being pressed, nothing may move under the pointer. */
let pressEnded = Promise.resolve();

main.addEventListener("pointerdown", ({ button }) => {
  if (button !== 0) return;
  pressEnded = new Promise((resolve) => {
    const listening = new AbortController();
    const end = () => {
      listening.abort();
      // The click comes after the release.
      setTimeout(resolve);
    };
    for (const name of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
      addEventListener(name, end, { signal: listening.signal });
    }
  });
});
addEventListener("hashchange", () => {
  if (document.activeElement?.matches("[data-follows]")) main.focus({ preventScroll: true });
  update();
});
addEventListener("refresh", update);
document.addEventListener("visibilitychange", update);
update();

async function update() {
  const turn = ++latest;
  const isLatest = () => turn === latest;
  clearTimeout(timer);
  try {
    await load(isLatest);
  } catch (error) {
    if (!isLatest()) return;
    known = null;
    setLive(false);
    if (error instanceof api.Problem && error.status === 401) return askForToken();
    showLost(error);
  }
  if (isLatest()) timer = setTimeout(update, POLL_MS);
}

/** @param {() => boolean} isLatest */
async function load(isLatest) {
  const { view, params } = current();
  const status = await api.status({ scope: params.scope ?? "", ...(view === "rule" && { rule: params.name ?? "" }) });
  const edition = `${status.id} ${status.reloads}`;
  if (known?.edition !== edition) {
    known = { edition, rules: new Map((await api.rules()).rules.map((rule) => [rule.name, rule])) };
  }
  const { rules } = known;
  await pressEnded;
  if (!isLatest()) return;
  showHealth(status, rules);
  // A view reads from Redis, which a tab that nobody looks at need not cause.
  if (document.hidden && !main.hidden) return;

  const content = await render(view, { params, status, rules });
  await pressEnded;
  if (!isLatest()) return;
  setLive(true);
  show(content, view);
}

/**
 * @param {string} view
 * @param {import("./route.js").Context} context
 */
async function render(view, context) {
  try {
    return (await VIEWS.get(view)?.(context)) ?? page({ title: "There is no such page" });
  } catch (error) {
    if (!(error instanceof api.Problem) || error.status === 401) throw error;
    return page({ title: "This can't be shown" }, notice("warning", error.message));
  }
}

/**
 * @param {HTMLElement} content
 * @param {string} view
 */
function show(content, view) {
  const before = main.firstElementChild;
  patch(main, [content]);
  document.title = `${content.dataset.title} · Penstock`;
  const section = address(view === "rule" || view === "upstream" ? `${view}s` : view);
  for (const link of sections.querySelectorAll("a")) link.ariaCurrent = link.hash === section ? "page" : null;
  const isAnotherPage = before !== null && before !== main.firstElementChild;
  restoreScroll(isAnotherPage);
  if (isAnotherPage && !document.activeElement?.closest("#search:has(input:not(:placeholder-shown))")) main.focus({ preventScroll: true });
}

/**
 * Numbers that are no longer live are hidden.
 * @param {boolean} isLive
 */
function setLive(isLive) {
  main.hidden = sections.hidden = !isLive;
  enableSearch(isLive);
}
