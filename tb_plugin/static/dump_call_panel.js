/** One call: its line of code, its arguments and results, a stored tensor, and its stack. */

import { changeDetector, element } from "./dom.js";
import { downloadButton } from "./download.js";
import { checkPart } from "./dump_check.js";
import { DIRECTIONS, STATISTICS, figure, heading, mark, sourceLine, table, typeOf } from "./dump_parts.js";
import { tensorPanel } from "./dump_tensor_panel.js";
import { counted, whole } from "./words.js";

/**
 * @typedef {import("./dump_api.js").Call} Call
 * @typedef {import("./dump_api.js").Slot} Slot
 */

/** @param {(name: string) => void} goTo */
export function callPanel(goTo) {
  const [top, stack] = [element("div", { class: "call-top" }), element("div")];
  const tensor = tensorPanel();
  const root = element("section", { class: "card call-panel", "aria-label": "Call" }, top, tensor.element, stack);
  const changed = changeDetector();
  let showsFramework = false;

  /** @param {Call} call */
  function drawStack(call) {
    const hidden = call.stack.filter((frame) => frame.is_framework).length;
    const list = element("ol", { class: "stack", "aria-label": "Stack" });
    const toggle = element("button", { onclick: () => ((showsFramework = !showsFramework), fill()) });
    const fill = () => {
      const frames = call.stack.filter((frame) => showsFramework || !frame.is_framework);
      list.replaceChildren(...frames.map(frameItem));
      toggle.textContent = `${showsFramework ? "Hide" : "Show"} ${counted(hidden, "framework frame")}`;
    };
    fill();
    const title = call.direction === "backward" ? "Stack of its forward call" : "Stack";
    stack.replaceChildren(
      ...(call.stack.length ? [heading(`${title}, innermost first`, hidden ? toggle : ""), list] : []),
    );
  }

  return {
    element: root,
    /** @param {string} text */
    say(text) {
      if (!changed(text)) return;
      top.replaceChildren(element("p", { class: "empty" }, text));
      stack.replaceChildren();
      tensor.show(null);
    },
    /**
     * @param {import("./dump_api.js").Part} part
     * @param {Call} call
     */
    show(part, call) {
      if (!changed(part, call)) return tensor.redraw();
      /** @param {Slot | undefined} slot */
      const open = (slot) => {
        rows.forEach((row, at) => {
          row.classList.toggle("chosen", call.slots[at] === slot);
          row.querySelector("button")?.setAttribute("aria-pressed", String(call.slots[at] === slot));
        });
        tensor.show(slot ? { ...part, call: call.name, slot: slot.slot } : null);
      };
      const rows = call.slots.map((slot) => slotRow(slot, () => open(slot)));
      const hadFocus = top.contains(document.activeElement);
      top.replaceChildren(...introduction(call, goTo), ...checkPart(call.check), ...slotsPart(call, rows));
      if (hadFocus) top.querySelector("button")?.focus({ preventScroll: true });
      drawStack(call);
      open(mostTelling(call.slots));
    },
  };
}

/**
 * @param {Call} call
 * @param {(name: string) => void} goTo
 */
function introduction(call, goTo) {
  const related = call.related.map(({ name, direction }) =>
    element("button", { onclick: () => goTo(name), title: name }, `Its ${DIRECTIONS[direction]}`),
  );
  const around = call.ancestors.at(-1);
  const facts = [
    call.position === null ? "" : `Call ${whole(call.position + 1)} of the step`,
    around && !call.class ? `in ${call.module ?? around}` : "",
    call.children ? `${counted(call.children, "call")} directly inside` : "",
    call.is_recompute ? "recomputed for the backward" : "",
  ];
  const unrecorded = "This has no entry of its own: it only groups calls, was filtered out, or has not returned.";
  return [
    element("div", { class: "dump-heading" }, element("h2", {}, element("code", {}, call.name)), ...related),
    element("p", { class: "muted" }, facts.filter(Boolean).join(" · ")),
    sourceLine(call.source, call.code),
    call.cause ? element("p", { class: "cause" }, element("b", {}, "NaN or Inf begins here. "), call.cause) : "",
    call.raised ? element("p", { class: "cause" }, `It raised ${call.raised}.`) : "",
    call.position === null ? element("p", { class: "muted" }, unrecorded) : "",
  ];
}

/**
 * @param {Call} call
 * @param {HTMLElement[]} rows
 */
function slotsPart(call, rows) {
  if (!rows.length) return [];
  const tensors = call.slots.flatMap(({ tensor }) => tensor ?? []);
  const hints = [
    call.direction === "backward" ? "input is the gradient of its outputs, and output that of its inputs." : "",
    call.slot_count > rows.length ? `${whole(rows.length)} of ${whole(call.slot_count)} values are listed.` : "",
    tensors.length && !tensors.some((one) => one.is_stored)
      ? 'For histograms and values, dump with task="tensor".'
      : "",
  ];
  const fields = /** @type {const} */ (["dtype", "shape", ...STATISTICS, "nans", "infs", "weight", "checksum"]);
  const download = downloadButton(`the arguments of ${call.name}`, call.name, () => [
    ["slot", "value", ...fields],
    ...call.slots.map(({ slot, value, tensor }) => [
      ...[slot, value],
      ...fields.map((field) => (field === "shape" ? tensor && `[${tensor.shape.join(", ")}]` : tensor?.[field])),
    ]),
  ]);
  const title =
    call.direction === "forward" ? "Arguments and results" : call.direction === "debug" ? "Values" : "Gradients";
  return [
    heading(title, download),
    table(title, ["Slot", "Type or value", "Min", "Max", "Mean", "Norm"], rows),
    element("p", { class: "muted hint" }, hints.filter(Boolean).join(" ")),
  ];
}

/**
 * @param {Slot} slot
 * @param {() => void} onOpen
 */
function slotRow({ slot, side, tensor, value }, onOpen) {
  if (!tensor) {
    const cells = [element("th", { scope: "row" }, slot), element("td", { colspan: "5", class: "value" }, value ?? "")];
    return element("tr", { class: side }, ...cells);
  }
  const name = tensor.is_stored
    ? element("button", { class: "link", title: "Show its histogram and values" }, slot)
    : slot;
  const counts = [
    tensor.nans ? mark("NaN", `${whole(Number(tensor.nans))} NaN`) : "",
    tensor.infs
      ? mark(
          tensor.holds === "-Inf" ? "-Inf" : "Inf",
          `${whole(Number(tensor.infs))} ${tensor.holds === "-Inf" ? "-" : ""}Inf`,
        )
      : "",
    tensor.nans || tensor.infs ? "" : mark(tensor.holds),
  ];
  const facts = [tensor.weight, tensor.checksum && `checksum ${tensor.checksum}`, tensor.placements].filter(Boolean);
  const title = tensor.requires_grad ? "Requires a gradient" : "Requires no gradient";
  return element(
    "tr",
    { class: `${side} ${tensor.is_stored ? "stored" : ""}`, ...(tensor.is_stored && { onclick: onOpen }) },
    element("th", { scope: "row" }, name),
    element("td", { class: "value", title }, typeOf(tensor), ...counts, element("small", {}, facts.join(" · "))),
    ...STATISTICS.map((key) => element("td", { title: String(tensor[key] ?? "") }, figure(tensor[key]))),
  );
}

/**
 * The stored tensor to open first: an output before an input, and NaN or Inf before all.
 * @param {Slot[]} slots
 */
function mostTelling(slots) {
  const stored = slots.filter(({ tensor }) => tensor?.is_stored);
  const ordered = [...stored.filter(({ side }) => side === "output"), ...stored];
  return ordered.find(({ tensor }) => tensor?.holds && tensor.holds !== "-Inf") ?? ordered[0];
}

/** @param {import("./dump_api.js").Frame} frame */
function frameItem({ place, function: name, code, is_framework }) {
  const where = element("span", { class: "muted" }, place, name ? ` in ${name}` : "");
  return element("li", { class: is_framework ? "framework" : "" }, where, element("code", {}, code));
}
