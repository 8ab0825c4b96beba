// Making and editing the accounts that Penstock keeps, and their keys.

import * as api from "../api.js";
import { Objection, ask, expiryField, labelled, selection, unlessGone } from "../dialog.js";
import { element } from "../dom.js";
import { visible } from "../format.js";
import { clientAddress } from "../parts/links.js";

const GRACES = { "0s": "No longer", "1h": "1 hour", "24h": "24 hours", "7d": "7 days", "30d": "30 days" };

/** @param {api.Account} [account] */
function accountFields(account) {
  const lines = Object.entries(account?.fields ?? {}).map(([name, value]) => `${name}: ${value}`);
  return [
    labelled("Fields that rules read, one on each line", element("textarea", { name: "fields", rows: 4, placeholder: "plan: pro" }, lines.join("\n"))),
    labelled("Parent, such as its team (optional)", element("input", { name: "parent", value: account?.parent ?? "", spellcheck: "false" })),
  ];
}

/** @param {string} text */
function readFields(text) {
  /** @type {Map<string, string>} */
  const fields = new Map();
  for (const line of text.split("\n").filter((line) => line.trim())) {
    const [, name, value = ""] = /^\s*([^:=]+?)\s*[:=]\s*(.*?)\s*$/.exec(line) ?? [];
    if (!name) throw new Objection("Write each field as a name, a colon and a value, as in plan: pro.");
    if (fields.has(name)) throw new Objection(`The field ${visible(name)} is there twice.`);
    fields.set(name, value);
  }
  return fields;
}

export function makeAccount() {
  const fields = [labelled("Name", element("input", { name: "name", required: true, spellcheck: "false" })), ...accountFields()];
  ask({ title: "Make an account", detail: "Its name can't be changed later. Its page issues its keys.", verb: "Make account", tone: "primary" }, fields, async (read) => {
    const [name, given] = [read("name"), Object.fromEntries(readFields(read("fields")))];
    const taken = await api.account(name).catch((error) => {
      if (error.status !== 404) throw error;
    });
    if (taken) throw new Objection("An account has that name already.");
    const { id } = await api.makeAccount(name, { fields: given, parent: read("parent") || null });
    location.hash = clientAddress("account", id);
    return `Made the account ${visible(id)}.`;
  });
}

/** @param {api.Account} account */
export function editAccount(account) {
  const detail = `Every gateway follows within a second. What ${visible(account.id)} has used stays counted.`;
  ask({ title: "Edit this account", detail, verb: "Save", tone: "primary" }, accountFields(account), async (read) => {
    // Only what was edited is sent, so that what someone else has changed meanwhile stands.
    const [before, after] = [new Map(Object.entries(account.fields)), readFields(read("fields"))];
    const edited = [...new Set([...before.keys(), ...after.keys()])].filter((name) => before.get(name) !== after.get(name));
    const parent = read("parent") || null;
    const fields = Object.fromEntries(edited.map((name) => [name, after.get(name) || null]));
    await api.changeAccount(account.id, { fields, ...(parent !== account.parent && { parent }) });
    return `Saved ${visible(account.id)}.`;
  });
}

/** @param {string} account */
export function issueKey(account) {
  const fields = [labelled("Name, to tell keys apart (optional)", element("input", { name: "name", maxlength: 64 })), expiryField()];
  ask({ title: "Make a key", detail: `Whoever has it calls as ${visible(account)}.`, verb: "Make key", tone: "primary" }, fields, async (read) => {
    const { key } = await api.issueKey(account, { name: read("name") || null, expires: read("expires") || null });
    return { said: `It is a key of ${visible(account)}.`, secret: key };
  });
}

/** @param {api.Key} key */
export const keyName = ({ name, last_characters, id }) => visible(name ?? (last_characters ? `…${last_characters}` : id));

/** @param {api.Key} old */
export function rotateKey(old) {
  const fields = [labelled("The old key goes on working for", selection("grace", GRACES, "24h")), expiryField()];
  ask({ title: "Rotate this key?", detail: `A new key takes the place of ${keyName(old)}.`, verb: "Rotate", tone: "primary" }, fields, async (read) => {
    const { key } = await api.rotateKey(old.id, { grace: read("grace"), ...(read("expires") && { expires: read("expires") }) });
    return { said: `It takes the place of ${keyName(old)}.`, secret: key };
  });
}

/** @param {api.Key} key */
export function revokeKey(key) {
  const detail = `${keyName(key)} stops working on every gateway within a second. This can't be undone.`;
  ask({ title: "Revoke this key?", detail, verb: "Revoke", tone: "danger" }, [], async () => {
    await unlessGone(api.revokeKey(key.id), "That key");
    return `Revoked ${keyName(key)}.`;
  });
}
