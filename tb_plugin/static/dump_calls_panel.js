/** The calls of one step of one rank: the module tree, or the list that a search finds. */

import { get } from "./api.js";
import { checkBox, searchBox } from "./controls.js";
import { changeDetector, element } from "./dom.js";
import { downloadButton } from "./download.js";
import { allRows } from "./dump_api.js";
import { checkMark } from "./dump_check.js";
import { DIRECTIONS, figure, mark, typeOf } from "./dump_parts.js";
import { LazyTree } from "./dump_tree.js";
import { counted, whole } from "./words.js";

/**
 * @typedef {import("./dump_api.js").CallRow} CallRow
 * @typedef {import("./dump_api.js").Dump} Dump
 */

const COLUMNS = /** @type {const} */ (["min", "max", "norm"]);
const CSV_FIELDS = /** @type {const} */ (["dtype", "min", "max", "mean", "norm", "nans", "infs"]);

/**
 * @param {import("./selection.js").Selection} selection
 * @param {(name: string) => void} onPick
 */
export function callsPanel(selection, onPick) {
  /** @type {Record<string, string | number>} */
  let query = {};
  /** @type {string | null} */
  let origin = null;
  /** @type {string | null} The user has it in sight, so the tree need not be moved to it. */
  let revealed = null;
  const [listChanged, rowsChanged] = [changeDetector(), changeDetector()];
  const status = element("p", { class: "muted", role: "status" });
  const empty = element("p", { class: "empty" });
  /** @type {LazyTree<CallRow>} */
  const tree = new LazyTree("Calls", {
    cells: (row) => cells(row, query.show !== "tree"),
    classes: (row) => `${row.class ? "module" : ""} ${row.is_origin ? "origin" : ""}`,
    hasChildren: (row) => query.show === "tree" && row.children > 0,
    onPick: ({ name }) => onPick((revealed = name)),
    onError: (error) => (status.textContent = error.message),
  });
  const search = searchBox("Search calls", "Search: call, module or file:line", (callSearch) =>
    selection.set({ callSearch }),
  );
  const nonFinite = checkBox("With NaN or Inf", () => selection.set({}));
  const jump = element("button", { onclick: () => origin && goTo(origin) }, "First non-finite");
  const collapse = element("button", { onclick: () => tree.collapse() }, "Fold all");
  const download = downloadButton(
    "the calls",
    () => `calls-step${query.step}-rank${query.rank}`,
    async () => [
      ["name", "module", "source", "holds", "output_shape", ...CSV_FIELDS.map((field) => `output_${field}`)],
      ...(await allRows("dump_calls", { ...query, show: query.show === "tree" ? "all" : query.show })).map(csvRow),
    ],
  );
  const headings = ["Call", "Output", "Min", "Max", "Norm"].map((text) => element("span", {}, text));

  /** @param {string} name */
  function goTo(name) {
    revealed = null;
    nonFinite.input.checked = false;
    search.element.value = "";
    selection.set({ callSearch: "" });
    onPick(name);
  }

  return {
    element: element(
      "section",
      { class: "card calls-panel", "aria-label": "Calls of the dump" },
      element("div", { class: "toolbar" }, search.element, nonFinite.element, jump, collapse),
      element("div", { class: "call-columns", "aria-hidden": "true" }, ...headings),
      empty,
      tree.element,
      element("div", { class: "calls-footer" }, status, download),
    ),
    /** Shows a call in the tree, whatever was searched for. */
    goTo,
    /**
     * @param {import("./dump_api.js").Part} part
     * @param {Dump} dump
     * @param {import("./dump_api.js").Call | null} call
     * @param {string} words
     */
    async update(part, dump, call, words) {
      search.show(words);
      origin = dump.origin;
      jump.disabled = !origin;
      jump.title = origin ?? "No call makes NaN or Inf in this step of this rank";
      download.hidden = tree.element.hidden = Boolean(dump.error);
      if (dump.error) return void ([empty.textContent, status.textContent] = [dump.error, ""]);
      const show = nonFinite.input.checked ? "non_finite" : words.trim() ? "all" : "tree";
      const next = { ...part, show, search: words };
      collapse.disabled = show !== "tree";
      const isOtherPart = JSON.stringify(next) !== JSON.stringify(query);
      if (rowsChanged(next, dump.revision)) {
        const isOtherList = listChanged(part.dump, show, words);
        const load = (/** @type {CallRow | null} */ parent, /** @type {object} */ page) =>
          get("dump_calls", { ...next, parent: parent?.name, ...page });
        query = next;
        await tree.show({ load, key: (row) => row.name }, !isOtherList).catch((error) => {
          rowsChanged();
          throw error;
        });
        if (isOtherList && show === "tree" && !call?.ancestors.length) await tree.expandOutermost();
        if (isOtherPart) revealed = null;
      }
      // While the user goes on by keys, the call is already an old one.
      if (revealed !== (call?.name ?? null) && (!revealed || selection.current.call !== revealed)) {
        revealed = call?.name ?? null;
        await tree.reveal(!call ? [] : show === "tree" ? [...call.ancestors, call.name] : [call.name]);
      }
      empty.textContent = tree.total ? "" : nothing(dump, show);
      const text = show === "tree" ? extent(dump) : `${whole(tree.total)} of ${counted(dump.entries, "call")}`;
      if (status.textContent !== text) status.textContent = text;
    },
  };
}

/**
 * @param {CallRow} row
 * @param {boolean} isFlat
 */
function cells(row, isFlat) {
  const count = row.class ? (row.number ? ` ${row.number}` : "") : row.direction ? `.${row.number}` : "";
  const label = element(
    "span",
    { class: "label" },
    element("bdi", {}, row.label, row.class ? "" : element("i", {}, count)),
  );
  const context = row.class ?? (isFlat && row.module ? `in ${row.module}` : "");
  const direction = row.direction === "forward" && !isFlat ? "" : DIRECTIONS[row.direction];
  const inside = !row.holds && row.within !== "-Inf" && row.within;
  const name = element(
    "span",
    { class: "name", title: [row.name, row.source].filter(Boolean).join("\n") },
    label,
    element("span", { class: "context" }, context, row.class && count ? `, call${count}` : ""),
    direction ? element("span", { class: "direction" }, direction) : "",
    row.is_origin ? element("span", { class: "mark-origin" }, "origin") : "",
    row.is_damaged ? element("span", { class: "mark-origin" }, "damaged") : "",
    checkMark(row.check_status),
    inside ? mark(inside, `${inside} inside`) : mark(row.holds),
  );
  const type = row.output ? typeOf(row.output) : "";
  const figures = COLUMNS.map((key) => element("span", {}, figure(row.output?.[key], 3)));
  return [name, element("span", { title: type }, type), ...figures];
}

/** @param {CallRow} row */
function csvRow({ name, module, source, holds, output }) {
  return [
    name,
    module,
    source,
    holds,
    output && `[${output.shape.join(", ")}]`,
    ...CSV_FIELDS.map((key) => output?.[key]),
  ];
}

/** @param {Dump} dump */
function extent({ entries, task, level, non_finite }) {
  const holding = Object.entries(non_finite).map(
    ([word, count]) => `${whole(count)} with ${word === "-Inf" ? "only -Inf, as in a mask" : word}`,
  );
  return [counted(entries, "call"), task && `task ${task}`, level && `level ${level}`, ...holding]
    .filter(Boolean)
    .join(" · ");
}

/**
 * @param {Dump} dump
 * @param {string} show
 */
function nothing({ task }, show) {
  if (show !== "tree")
    return "No call fits. Each word must be in the call's name, its module's name, or its file:line.";
  return task === "overflow_check"
    ? "The overflow check met no NaN or Inf in this step, so it kept no call."
    : "This step has no calls yet. If it stays so, check the debugger's `list` and `scope`.";
}
