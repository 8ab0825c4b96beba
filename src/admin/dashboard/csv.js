// Hands the reader a table as a file.

import { element } from "./dom.js";

/** A spreadsheet takes a cell that starts so for a formula. */
const FORMULA = /^[\s=+@-]/;

/** @param {string | number} value */
const cell = (value) => (typeof value === "number" ? String(value) : `"${FORMULA.test(value) ? "\u200b" : ""}${value.replaceAll('"', '""')}"`);

/**
 * @param {string} name
 * @param {(string | number)[][]} rows
 */
export function downloadCsv(name, rows) {
  // Excel reads a file as UTF-8 only if it starts with this mark.
  const text = `\ufeff${rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("")}`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
