/** Two aligned calls: their lines of code, and each tensor of A above the same one of B. */

import { get } from "./api.js";
import { element } from "./dom.js";
import { downloadButton } from "./download.js";
import { STATISTICS, figure, heading, mark, sourceLine, table, typeOf } from "./dump_parts.js";

/**
 * @typedef {import("./dump_api.js").PairRow} PairRow
 * @typedef {import("./dump_api.js").Call} Call
 * @typedef {import("./dump_api.js").Slot} Slot
 * @typedef {{slots: (Slot | undefined)[], gap?: PairRow["tensors"][number]}} SlotPair
 */

const SIDES = ["A", "B"];
const MEASURES = /** @type {const} */ (["relative", "cosine", "max_error"]);

/**
 * @param {PairRow} row
 * @param {import("./dump_api.js").Part[]} parts Of A and B.
 * @param {(part: import("./dump_api.js").Part, call: string) => void} onOpen
 * @returns {Promise<(Node | string)[]>}
 */
export async function pairContent(row, parts, onOpen) {
  /** @type {(Call | null)[]} */
  const calls = await Promise.all(
    [row.a, row.b].map(async (call, side) => call && (await get("dump_call", { ...parts[side], call })).call),
  );
  const sameLine = calls[0]?.source === calls[1]?.source;
  const sides = calls.flatMap((call, side) => {
    const name = call ? element("code", {}, call.name) : element("span", { class: "muted" }, "has no such call");
    const open =
      call && element("button", { onclick: () => onOpen(parts[side], call.name) }, `Open ${SIDES[side]} in Dumps`);
    const title = element("h2", {}, element("span", { class: "side" }, SIDES[side]), name);
    const source = call && (side || !sameLine) ? sourceLine(call.source, call.code) : "";
    return [element("div", { class: "dump-heading" }, title, open ?? ""), source];
  });
  const pairs = slotPairs(row, calls);
  const download = downloadButton("the two calls", `${row.a ?? row.b}.compared`, () => [
    ["side", "slot", "value", ...STATISTICS, ...MEASURES],
    ...pairs.flatMap(({ slots, gap }) =>
      slots.flatMap((slot, side) => {
        const numbers = [...STATISTICS.map((key) => slot?.tensor?.[key]), ...MEASURES.map((key) => gap?.[key])];
        return slot ? [[SIDES[side], slot.slot, written(slot), ...numbers]] : [];
      }),
    ),
  ]);
  const headings = ["Slot", "", "Type or value", "Min", "Max", "Mean", "Norm"];
  return [...sides, heading("Arguments and results", download), table("Both calls", headings, pairs.flatMap(pairRows))];
}

/**
 * Tensors as the comparison paired them, and the rest by their slots.
 * @param {PairRow} row
 * @param {(Call | null)[]} calls
 * @returns {SlotPair[]}
 */
function slotPairs({ tensors }, [a, b]) {
  const left = new Map(b?.slots.map((slot) => [slot.slot, slot]));
  const gaps = new Map(tensors.map((gap) => [gap.a, gap]));
  const taken = new Set(tensors.map((gap) => gap.b));
  const pairs = (a?.slots ?? []).map((slot) => {
    const gap = gaps.get(slot.slot);
    const other = gap || !taken.has(slot.slot) ? left.get(gap?.b ?? slot.slot) : undefined;
    left.delete(other?.slot ?? "");
    return { slots: [slot, other], gap };
  });
  return [...pairs, ...[...left.values()].map((slot) => ({ slots: [undefined, slot] }))];
}

/** @param {Slot} slot */
function written({ tensor, value }) {
  return tensor ? typeOf(tensor) : (value ?? "");
}

/**
 * One row where both agree.
 * @param {SlotPair} pair
 */
function pairRows({ slots, gap }) {
  const texts = slots.map((slot) => slot && [written(slot), ...STATISTICS.map((key) => slot.tensor?.[key])]);
  const agree = !gap?.differs && String(texts[0]) === String(texts[1]);
  const shown = slots.flatMap((slot, side) => (slot && !(agree && side) ? [{ slot, side }] : []));
  const names = [...new Set(shown.map(({ slot }) => slot.slot))].join(" / ");
  const facts = [
    shown[0].slot.tensor?.weight,
    gap?.differs && (gap.relative ? `differs by ${figure(gap.relative, 2)}` : "other checksum"),
    gap?.differs && gap.cosine !== null && `cosine ${figure(gap.cosine, 7)}`,
    gap?.differs && gap.max_error !== null && `max error ${figure(gap.max_error, 2)}`,
  ].filter(Boolean);
  const blame = gap?.is_blamed ? "blamed" : "";
  /** @param {number} column */
  const style = (column) => (shown.length > 1 && texts[0]?.[column] !== texts[1]?.[column] ? "unequal" : "");
  const rows = shown.map(({ slot, side }, at) =>
    element(
      "tr",
      { class: `${blame} ${at ? "second" : ""}` },
      at ? "" : element("th", { scope: "row", rowspan: `${shown.length + Number(facts.length > 0)}` }, names),
      element("td", { class: "muted" }, agree ? "both" : SIDES[side]),
      element("td", { class: `value ${style(0)}` }, written(slot), mark(slot.tensor?.holds ?? null)),
      ...STATISTICS.map((key, column) => {
        const value = slot.tensor?.[key];
        return element("td", { class: style(column + 1), title: String(value ?? "") }, figure(value, 5));
      }),
    ),
  );
  const note = element("td", { colspan: "6", class: "value note" }, facts.join(" · "));
  return facts.length ? [...rows, element("tr", { class: `${blame} second` }, note)] : rows;
}
