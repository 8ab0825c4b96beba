// One client: whether it is being refused, why, and what can be done about it.

import { editAccount } from "../actions/accounts.js";
import { BANNABLE, banClient } from "../actions/bans.js";
import * as api from "../api.js";
import { element } from "../dom.js";
import { fieldName, visible } from "../format.js";
import { dailyCard, fieldTags, keysCard, lacksKey, ledgerCards, teamCard } from "../parts/account.js";
import { bansTable } from "../parts/bans.js";
import { countersCard } from "../parts/counters.js";
import { button, buttons, card, notice, page, storeScope } from "../parts/layout.js";
import { clientAddress, clientText } from "../parts/links.js";
import { refusalsCard } from "../parts/refusals.js";
import { isUntraceable, verdict } from "../parts/verdict.js";
import { questionFor } from "../search.js";

/** @param {import("../route.js").Context} context */
export async function clientView(context) {
  const { params: { field = "", value = "" }, status } = context;
  const client = await find(field, value);
  if (!client) return page({ title: "No client is named" }, notice("neutral", "A caller that sends no key is found by its address."));
  // The address had a key in place of a name.
  if (client.account && client.value !== value) history.replaceState(history.state, "", clientAddress(client.field, client.value));

  const { counters, account } = client;
  const kept = account && status.keeps_accounts ? await api.account(account.id).catch(() => undefined) : undefined;
  const [isKeyless, ...cards] = await Promise.all([
    kept && lacksKey(context, kept.id),
    kept && keysCard(context, kept.id),
    account && status.keeps_history && dailyCard(context, account.id),
    kept && teamCard(context, kept),
    ...ledgerCards(context, counters ?? []),
  ]);
  const bans = [...client.bans, ...bansByRules(context, client)];
  const actions = [kept && button("Edit", "edit", () => editAccount(kept)), BANNABLE.includes(client.field) && button("Ban this client", "ban", () => banClient(status, client))];
  return page(
    {
      title: visible(client.value),
      kind: client.field === "ip" && client.value.includes("/") ? "Range" : fieldName(client.field),
      heading: clientText(client.value),
      about: fieldTags(account?.fields ?? {}),
      action: status.may_change && buttons(...actions),
    },
    element("div", { id: "verdict", "data-key": "verdict" }, verdict(context, client, Boolean(isKeyless))),
    bans.length > 0 && card({ id: "bans", title: "Bans", scope: storeScope(status) }, bansTable(bans, status)),
    counters && !isUntraceable(client) && countersCard(context, client, counters),
    refusalsCard(context, client.refusals),
    ...cards,
  );
}

/**
 * @param {string} field
 * @param {string} value
 */
async function find(field, value) {
  if (!field || !value.trim()) return undefined;
  const question = questionFor(field, value);
  const [client] = (await api.search(question)).clients;
  // The key that found an account may have been withdrawn since.
  const hasMoved = question.text !== value && (client?.field !== field || client.value !== value);
  return hasMoved ? (await api.search({ field, text: value })).clients[0] : client;
}

/**
 * @param {import("../route.js").Context} context
 * @param {api.Client} client
 * @returns {api.Ban[]}
 */
function bansByRules({ rules }, { counters }) {
  return (counters ?? []).flatMap(({ rule, id, key, shadow, tiers }) => {
    const banned_for = Math.max(0, ...tiers.map((tier) => tier.banned_for));
    const field = rules.get(rule)?.key?.join(" ") ?? "";
    return banned_for && !shadow ? [{ field, value: key, reason: null, rule, id, banned_for }] : [];
  });
}
