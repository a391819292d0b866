/** Two dumps side by side: where they part, every aligned call of that step and rank, and the chosen pair. */

import { get } from "./api.js";
import { checkBox, picker, plainOptions, searchBox } from "./controls.js";
import { changeDetector, element } from "./dom.js";
import { downloadButton } from "./download.js";
import { allRows } from "./dump_api.js";
import { STATUSES, compareVerdict } from "./dump_compare_verdict.js";
import { pairContent } from "./dump_pair_panel.js";
import { figure, noDumps } from "./dump_parts.js";
import { LazyTree } from "./dump_tree.js";
import { counted, whole } from "./words.js";

/**
 * @typedef {import("./dump_api.js").PairRow} PairRow
 * @typedef {import("./dump_api.js").Compared & import("./dump_api.js").Page<PairRow>} Compared
 */

const NARROWING = /** @type {const} */ (["stepA", "rankA", "stepB", "rankB"]);

/**
 * @param {import("./selection.js").Selection} selection
 * @returns {import("./index.js").View}
 */
export function dumpCompareView(selection) {
  /** @type {Record<string, string | number | null>} */
  let query = {};
  /** @type {Compared | null} */
  let compared = null;
  let [words, picks] = ["", 0];
  const [subjectChanged, listChanged] = [changeDetector(), changeDetector()];
  const sides = [sidePickers(selection, "A", "dump"), sidePickers(selection, "B", "otherDump")];
  const verdict = element("section", { class: "dump-verdict", "aria-label": "Verdict on the two dumps" });
  const pair = element("section", { class: "card call-panel", "aria-label": "Pair of calls" });
  const [status, empty] = [element("p", { class: "muted", role: "status" }), element("p", { class: "empty" })];
  const say = (/** @type {string} */ text) => pair.replaceChildren(element("p", { class: "empty" }, text));
  /** @type {LazyTree<PairRow>} */
  const list = new LazyTree("Aligned calls", {
    cells,
    classes: (row) => (row.status === "first" ? "origin" : ""),
    hasChildren: () => false,
    onPick: showPair,
    onError: (error) => (status.textContent = error.message),
  });
  const search = searchBox(
    "Search aligned calls",
    "Search: call or module",
    (text) => ((words = text), selection.set({})),
  );
  const differing = checkBox("Only differences", () => selection.set({}));
  const again = element("button", { onclick: () => (subjectChanged(), selection.set({})) }, "Compare again");
  again.title = "Reads the dumps again if they have changed";
  const download = downloadButton("the aligned calls", "aligned-calls", async () => [
    ["a", "b", "module", "status", "relative"],
    ...(await allRows("dump_compare", query)).map((row) => [row.a, row.b, row.module, row.status, row.relative]),
  ]);
  const headings = ["A", "B", "Outputs differ by"].map((text) => element("span", {}, text));
  const calls = element(
    "section",
    { class: "card calls-panel pairs", "aria-label": "Calls of both dumps" },
    element("div", { class: "toolbar" }, search.element, differing.element),
    element("div", { class: "call-columns", "aria-hidden": "true" }, ...headings),
    empty,
    list.element,
    element("div", { class: "calls-footer" }, status, download),
  );
  const panels = element("div", { class: "dump-panels", hidden: true }, calls, pair);
  const toolbar = element("div", { class: "toolbar" }, ...sides.map((side) => side.element), again);
  const [content, nothing] = [
    element("div", { class: "dump-content", hidden: true }, toolbar, verdict, panels),
    noDumps(),
  ];
  nothing.hidden = true;

  /** @param {PairRow} row */
  async function showPair(row) {
    const turn = ++picks;
    const parts = [query.dump, query.other].map((dump, side) => ({
      dump: String(dump),
      step: 0,
      rank: 0,
      ...compared?.places[side],
    }));
    try {
      const nodes = await pairContent(row, parts, (part, call) =>
        selection.set({ ...part, call, callSearch: "", view: "dumps" }),
      );
      if (turn === picks) pair.replaceChildren(...nodes);
    } catch (error) {
      if (turn === picks) say(/** @type {Error} */ (error).message);
    }
  }

  async function showFirst() {
    const row = compared?.rows.find(({ index }) => index === compared?.first_index);
    await list.reveal(row ? [`${row.index}`] : []);
    if (row) await showPair(row);
    else say("Choose a pair of calls to see their arguments and results.");
  }

  async function drawList() {
    query = { ...query, search: words, show: differing.input.checked ? "differing" : "all" };
    const own = query;
    if (!compared || !listChanged(own)) return;
    await list.show(
      { load: (_, page) => get("dump_compare", { ...own, ...page }), key: (row) => `${row.index}` },
      false,
    );
    empty.textContent = list.total ? "" : "No call fits.";
    const [a, b] = compared.places.map(({ step, rank }) => `step ${step}, rank ${rank}`);
    const counts = Object.entries(STATUSES).flatMap(([key, text]) => {
      const count = key === "first" ? 0 : compared?.counts[/** @type {PairRow["status"]} */ (key)];
      return count ? `${whole(count)} ${text}` : [];
    });
    status.textContent = [`${counted(list.total, "row")} of ${a}${a === b ? "" : ` and ${b}`}`, ...counts].join(" · ");
  }

  async function jumpToFirst() {
    [words, search.element.value, differing.input.checked] = ["", "", false];
    await drawList();
    await showFirst();
  }

  return {
    element: element("div", { class: "dumps" }, nothing, content),
    async update({ selected, dumps }) {
      nothing.hidden = dumps.length > 0;
      content.hidden = !dumps.length;
      if (!dumps.length) return;
      const dump = (dumps.find(({ id }) => id === selected.dump) ?? dumps[0]).id;
      // Comparing may take a minute, so it starts by itself only where there is no choice.
      const obvious = dumps.length === 2 ? dumps.find(({ id }) => id !== dump) : undefined;
      const other = (dumps.find(({ id }) => id === selected.otherDump) ?? obvious)?.id ?? null;
      await Promise.all([sides[0].show(dumps, dump, selected), sides[1].show(dumps, other, selected)]);
      const [step, rank, other_step, other_rank] = NARROWING.map((key) => selected[key]);
      const subject = { dump, other, step, rank, other_step, other_rank };
      again.hidden = !other;
      if (!subjectChanged(subject)) return drawList();
      [query, compared, panels.hidden] = [subject, null, true];
      verdict.replaceChildren(...compareVerdict(other ? "comparing" : "unchosen", jumpToFirst));
      if (!other) return;
      /** @type {Compared} */
      const answer = await get("dump_compare", { ...subject, fresh: 1 }).catch((error) => {
        subjectChanged();
        throw error;
      });
      verdict.replaceChildren(...compareVerdict(answer, jumpToFirst));
      if (answer.refusal) return;
      [compared, panels.hidden] = [answer, false];
      listChanged();
      await jumpToFirst();
    },
  };
}

/**
 * A dump, and which of its steps and ranks are compared.
 * @param {import("./selection.js").Selection} selection
 * @param {"A" | "B"} side
 * @param {"dump" | "otherDump"} key
 */
function sidePickers(selection, side, key) {
  const [stepKey, rankKey] = /** @type {const} */ ([`step${side}`, `rank${side}`]);
  const orAll = (/** @type {string} */ value) => (value ? Number(value) : null);
  const dump = picker(`Dump ${side}`, (id) => selection.set({ [key]: id || null, [stepKey]: null, [rankKey]: null }));
  const step = picker(`Step of ${side}`, (value) => selection.set({ [stepKey]: orAll(value) }));
  const rank = picker(`Rank of ${side}`, (value) => selection.set({ [rankKey]: orAll(value) }));
  /** @returns {[string, string][]} */
  const options = (/** @type {number[]} */ numbers) => [["", "all"], ...plainOptions(numbers)];
  return {
    element: element("div", { class: "toolbar side-pickers" }, dump.element, step.element, rank.element),
    /**
     * @param {{id: string, title: string}[]} dumps
     * @param {string | null} id
     * @param {import("./selection.js").Selected} selected
     */
    async show(dumps, id, selected) {
      const choices = dumps.map((one) => /** @type {[string, string]} */ ([one.id, one.title]));
      dump.show(id ? choices : [["", "Choose…"], ...choices], id ?? "");
      const { steps, ranks } = id ? await get("dump", { dump: id, step: selected[stepKey] }) : { steps: [], ranks: [] };
      step.element.hidden = steps.length < 2 && selected[stepKey] === null;
      rank.element.hidden = ranks.length < 2 && selected[rankKey] === null;
      step.show(options(steps), `${selected[stepKey] ?? ""}`);
      rank.show(options(ranks), `${selected[rankKey] ?? ""}`);
    },
  };
}

/** @param {PairRow} row */
function cells({ a, b, module, status, relative }) {
  const names = [a, b].map((name) => {
    const label = element("span", { class: "label" }, element("bdi", {}, name?.replace(/^(Module|Cell)\./, "") ?? ""));
    return element("span", { class: "name", title: name ? `${name}${module ? `\nin ${module}` : ""}` : "" }, label);
  });
  const measured = ["first", "differs", "rounding"].includes(status);
  const text = measured ? (relative ? figure(relative, 2) : "checksum") : STATUSES[status];
  const result = element(
    "span",
    { class: `result ${status}` },
    status === "first" ? element("span", { class: "mark-origin" }, "first") : "",
    text,
  );
  // From float32's rounding to no likeness at all.
  const share = typeof relative === "number" ? Math.max(0.04, Math.min(1, 1 + Math.log10(relative) / 7)) : 1;
  if (measured) result.style.setProperty("--share", `${Math.round(100 * share)}%`);
  return [...names, result];
}
