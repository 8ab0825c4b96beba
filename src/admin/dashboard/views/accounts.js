// The accounts that Penstock keeps.

import { makeAccount } from "../actions/accounts.js";
import * as api from "../api.js";
import { element } from "../dom.js";
import { moment } from "../format.js";
import { fieldTags } from "../parts/account.js";
import { button, card, empty, more, notice, page, table } from "../parts/layout.js";
import { clientLink } from "../parts/links.js";
import { refresh, varied } from "../route.js";

const PAGE = 50;
const COLUMNS = [{ name: "Account", class: "lead" }, { name: "Parent", class: "wide" }, { name: "Fields", class: "wide" }, { name: "Made", class: "number" }];

/** It stays out of the address, since people paste keys into any box. */
let filter = "";

/** @param {import("../route.js").Context} context */
export async function accountsView({ params: { after = "" }, status }) {
  if (!status.keeps_accounts) {
    const why = status.has_accounts ? "They come from a file or a look-up service, and are changed there. Search for one to see its page." : "None are set up.";
    return page({ title: "Accounts" }, notice("neutral", "Penstock does not keep the accounts", why));
  }
  const { accounts, next } = await api.accounts({ search: filter, after, limit: String(PAGE) });
  const rows = accounts.map(({ id, parent, fields, created }) => ({
    key: id,
    cells: [clientLink("account", id), parent && clientLink("account", parent), element("span", "named", ...fieldTags(fields)), moment(created)],
  }));
  const label = "Filter by name";
  const tools = element("input", { id: "account-filter", type: "search", value: filter, placeholder: label, "aria-label": label, oninput });
  return page(
    { title: "Accounts", action: status.may_change && button("Make an account", "make", makeAccount) },
    card(
      { id: "accounts", title: "By name", tools },
      rows.length ? table(COLUMNS, rows) : empty(filter ? "No account has that in its name." : "There are none yet."),
      element("div", "paging", after && more("First page", { after: "" }), next && more("Next page", { after: next })),
    ),
  );
}

/** @param {Event} event */
function oninput({ target }) {
  filter = /** @type {HTMLInputElement} */ (target).value;
  history.replaceState(history.state, "", varied({ after: "" }));
  refresh();
}
