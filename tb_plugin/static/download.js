/** Saves a chart's data as CSV. */

import { element } from "./dom.js";

/** @typedef {(string | number | boolean | null | undefined)[][]} Rows */

/** So that spreadsheets read it as UTF-8. */
const BYTE_ORDER_MARK = "\uFEFF";
const MAX_NAME_LENGTH = 120;

/**
 * @param {string} what As it follows "Download".
 * @param {string | (() => string)} fileName Without its ending.
 * @param {() => Rows | Promise<Rows>} rows The first has the headings.
 */
export function downloadButton(what, fileName, rows) {
  const label = `Download ${what} as CSV`;
  const button = element("button", { class: "download", title: label, "aria-label": label, onclick }, "CSV");
  async function onclick() {
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    try {
      save(typeof fileName === "string" ? fileName : fileName(), await rows());
      [button.textContent, button.title] = ["CSV", label];
    } catch (error) {
      [button.textContent, button.title] = ["Failed: try again", /** @type {Error} */ (error).message];
    }
    button.ariaDisabled = null;
  }
  return button;
}

/**
 * @param {string} name
 * @param {Rows} rows
 */
function save(name, rows) {
  const lines = rows.map((row) => `${row.map(cell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, ...lines], { type: "text/csv" }));
  const stem = name.replace(/[^\p{L}\p{N}._-]+/gu, "_").replace(/^[._-]+/, "");
  element("a", { href, download: `${stem.slice(0, MAX_NAME_LENGTH) || "chart"}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {Rows[number][number]} value */
function cell(value) {
  if (typeof value !== "string") return `${value ?? ""}`;
  const isNumber = /^-(Inf|\d+\.?\d*(e[-+]?\d+)?)$/i.test(value);
  // A spreadsheet would run it as a formula.
  const text = /^(\s*[=+\-@]|[\t\r])/.test(value) && !isNumber ? `'${value}` : value;
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}
