/**
 * Keeps the selection in TensorBoard's address, as `#trainermon&tm=1&tm.view=heatmap&tm.step=665`, so that a link
 * restores it and Back returns to the last view. `tm` is the version. What cannot be read is left unchosen.
 */

import { UNCHOSEN } from "./selection.js";

/**
 * @typedef {import("./selection.js").Selected} Selected
 * @typedef {{read: (text: string) => any, write?: (value: any) => string}} Field `read` gives undefined for nonsense.
 */

const PREFIX = "tm.";
const VERSION = "tm=1";

/** @type {Field} */
const TEXT = { read: (text) => text };
/** @type {Field} */
const WHOLE = { read: (text) => (/^\d{1,15}$/.test(text) ? Number(text) : undefined) };
/** @type {Field} */
const RANGE = {
  read(text) {
    const ends = text.split("-").map(WHOLE.read);
    return ends.length === 2 && ends[0] <= ends[1] ? ends : undefined;
  },
  write: (ends) => ends.join("-"),
};
/** @type {Field} */
const LINES = { read: (text) => text.split("\n"), write: (lines) => lines.join("\n") };
/** @type {Field} */
const PLACE = {
  read: (text) => /^(?<kind>[^:]+):(?<layer>.*)$/s.exec(text)?.groups,
  write: ({ kind, layer }) => `${kind}:${layer}`,
};
/** @returns {Field} */
const oneOf = (/** @type {unknown[]} */ ...values) => ({ read: (text) => values.find((one) => `${one}` === text) });

/** @type {Record<Exclude<keyof Selected, "jumps">, Field>} */
const FIELDS = {
  view: oneOf("overview", "heatmap", "layer", "attention", "dumps", "compare"),
  ...{ run: TEXT, rank: WHOLE, step: WHOLE, place: PLACE, steps: RANGE, ranks: RANGE, kind: TEXT, op: TEXT },
  ...{ scale: oneOf("relative", "log", "raw"), axes: oneOf("layer-step", "rank-step", "layer-rank") },
  ...{ only: oneOf(true), search: TEXT, depth: WHOLE, opened: LINES, closed: LINES, statistic: TEXT },
  ...{ moduleSearch: TEXT, headSearch: TEXT, compare: oneOf("runs", "dumps"), otherRun: TEXT, rtol: TEXT },
  ...{ dump: TEXT, call: TEXT, callSearch: TEXT, otherDump: TEXT },
  ...{ stepA: WHOLE, rankA: WHOLE, stepB: WHOLE, rankB: WHOLE },
};
const ENTRIES = /** @type {[keyof FIELDS, Field][]} */ (Object.entries(FIELDS));

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {() => void} Writes the selection into the address.
 */
export function followLink(selection) {
  const { location, history } = window.parent;
  const parts = () => location.hash.slice(1).split("&");
  const isOurs = (/** @type {string} */ part) => part.startsWith(PREFIX) || part.startsWith("tm=");
  const own = () => parts().filter(isOurs).join("&");
  let known = own();
  selection.replace(read(known));
  window.parent.addEventListener("hashchange", () => {
    if (own() && own() !== known) selection.replace(read((known = own())));
  });
  return () => {
    const next = write(selection.current);
    if (next === own()) return;
    const { view } = read(own());
    const [tab, ...others] = parts().filter((part) => !isOurs(part));
    const url = `${location.pathname}${location.search}#${[tab || "trainermon", ...others, next].join("&")}`;
    history[view && view !== selection.current.view ? "pushState" : "replaceState"](history.state, "", url);
    known = own();
  };
}

/**
 * @param {string} link
 * @returns {Partial<Selected>}
 */
function read(link) {
  const given = new URLSearchParams(link.replaceAll("+", "%2B"));
  const values = ENTRIES.map(([key, field]) => {
    const text = given.get(PREFIX + key);
    return [key, text === null ? undefined : field.read(text)];
  });
  return Object.fromEntries(values.filter(([, value]) => value !== undefined));
}

/** @param {Selected} selected */
function write(selected) {
  const chosen = ENTRIES.filter(([key]) => JSON.stringify(selected[key]) !== JSON.stringify(UNCHOSEN[key]));
  const encoded = (/** @type {string} */ text) => encodeURIComponent(text.toWellFormed());
  const pairs = chosen.map(([key, field]) => `${PREFIX}${key}=${encoded((field.write ?? String)(selected[key]))}`);
  return [VERSION, ...pairs].join("&");
}
