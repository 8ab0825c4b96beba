// Asks for the admin token.

import * as api from "./api.js";
import { byId } from "./dom.js";
import { clearHealth } from "./health.js";
import { refresh } from "./route.js";

const form = byId("sign-in", HTMLFormElement);
const token = byId("token", HTMLInputElement);
const note = byId("sign-in-note", HTMLElement);

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = token.value.trim();
  token.value = "";
  if (/\p{Cc}/u.test(typed)) {
    note.textContent = "That token has a control character, which no request can carry. Copy it again.";
    return;
  }
  api.useToken(typed);
  form.hidden = true;
  refresh();
});

byId("sign-out", HTMLElement).addEventListener("click", () => {
  api.forgetToken();
  // The page's memory has what was searched for and tried.
  location.reload();
});

export function askForToken() {
  clearHealth();
  if (!form.hidden) return;
  form.hidden = false;
  note.textContent = api.forgetToken() ? "That token was not accepted." : "It is kept until this tab closes.";
  token.focus();
}
