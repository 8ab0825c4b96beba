// All current bans.

import { banClient } from "../actions/bans.js";
import * as api from "../api.js";
import { number } from "../format.js";
import { bansTable } from "../parts/bans.js";
import { button, card, empty, footnote, page, storeScope } from "../parts/layout.js";

const MOST_ROWS = 200;

/** @param {import("../route.js").Context} context */
export async function bansView({ status }) {
  const { bans } = await api.bans();
  const list = (/** @type {string} */ id, /** @type {string} */ title, /** @type {api.Ban[]} */ some) =>
    card(
      { id, title, scope: storeScope(status) },
      some.length ? bansTable(some.slice(0, MOST_ROWS), status) : empty("Nobody is banned this way."),
      some.length > MOST_ROWS && footnote(`There are ${number(some.length - MOST_ROWS)} more. Search for a client to see its bans.`),
    );
  return page(
    { title: "Bans", action: status.may_change && button("Ban a client", "ban", () => banClient(status)) },
    list("by-hand", "By hand", bans.filter((ban) => !ban.rule)),
    list("by-rules", "By rules", bans.filter((ban) => ban.rule)),
  );
}
