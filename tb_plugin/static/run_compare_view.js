/** Two runs overlaid, and the point where they part. */

import { Refused, chartSource, get } from "./api.js";
import { picker, plainOptions } from "./controls.js";
import { alertBanner, changeDetector, element, keyed, notes, statusBanner } from "./dom.js";
import { lineFigure } from "./figure.js";
import { stepSpan, upright } from "./step_axis.js";
import { kindTitle, layerTitle, runTitle, statisticTitle } from "./words.js";

/**
 * @typedef {import("./api.js").Diff} Diff
 * @typedef {import("./api.js").Line} Line
 * @typedef {import("./figure.js").Lines} Lines
 * @typedef {import("./index.js").Context} Context
 * @typedef {import("./selection.js").Selection} Selection
 */

/** @type {[string, string][]} */
const TOLERANCES = [["", "default"], ...plainOptions(["0", "1e-6", "1e-4", "1e-3", "1e-2", "1e-1"])];

/**
 * @param {Selection} selection
 * @returns {import("./index.js").View}
 */
export function runCompareView(selection) {
  const [headlines, origins, chosenLayers] = ["timeline", "layer", "layer"].map((route) => [
    chartSource(route),
    chartSource(route),
  ]);
  const [subjectChanged, verdictChanged] = [changeDetector(), changeDetector()];
  /** @type {Diff | null} */
  let diff = null;
  let isRefused = false;
  const other = picker("Run B", (id) => selection.set({ otherRun: id || null }));
  const tolerance = picker("Relative tolerance", (rtol) => selection.set({ rtol: rtol || null }));
  const toolbar = element("div", { class: "toolbar" }, other.element, tolerance.element);
  const verdict = element("section", { class: "verdict", "aria-label": "Verdict on the two runs" });
  const overlays = element("section", { class: "card figures overlays", "aria-label": "Both runs" });
  const figures = keyed(overlays, () => lineFigure(selection, 170));
  const say = (/** @type {Parameters<typeof statusBanner>} */ ...words) => {
    if (verdictChanged(words)) verdict.replaceChildren(statusBanner(...words));
  };

  /** @param {Context[]} sides */
  async function draw(sides) {
    const ask = (/** @type {ReturnType<typeof chartSource>[]} */ sources, /** @type {(side: number) => any} */ own) =>
      Promise.all(sources.map((source, side) => source(sides[side], own(side))));
    const lines = await ask(headlines, () => ({ derived: 1 }));
    const names = [...new Set(lines.flatMap(Object.keys))];
    /** @type {Lines[]} */
    const charts = names.map((name) => ({ title: statisticTitle(name), series: pair(lines.map((own) => own[name])) }));
    const { first, places, growth } = diff ?? {};
    if (growth?.length) charts.push(growthChart(growth));
    if (
      first &&
      places &&
      places[0].kind !== "scalars" &&
      sides.every(({ run }) => run.kinds.includes(places[0].kind))
    ) {
      const answers = await ask(origins, (side) => ({ ...places[side], rank: first.rank }));
      charts.splice(1, 0, ...layerChart(`First to differ, on rank ${first.rank}`, places[0], first.op, answers));
    }
    const { place, op } = sides[0].selected;
    if (place && place.layer !== places?.[0].layer && sides[1].run.kinds.includes(place.kind)) {
      charts.push(...layerChart("Chosen layer", place, op, await ask(chosenLayers, () => place)));
    }
    const shapes = first && diff?.parted ? [upright(first.step, "error", "dash")] : [];
    overlays.hidden = !charts.length;
    const parts = figures(charts.map(({ title }) => title));
    await Promise.all(parts.map((part, at) => part.draw(sides[0], { ...charts[at], shapes })));
  }

  return {
    element: element("div", { class: "column run-compare" }, toolbar, verdict, overlays),
    async update(context) {
      const { runs, run, selected } = context;
      const others = runs.filter(({ id }) => id !== selected.run);
      // Comparing may take minutes, so it starts by itself only where there is no choice.
      const entry = others.find(({ id }) => id === selected.otherRun) ?? (others.length === 1 ? others[0] : null);
      const options = others.map((one) => /** @type {[string, string]} */ ([one.id, runTitle(one)]));
      other.show(entry ? options : [["", "Choose…"], ...options], entry?.id ?? "");
      const own = selected.rtol === null || TOLERANCES.some(([value]) => value === selected.rtol);
      tolerance.show(own ? TOLERANCES : [...TOLERANCES, [`${selected.rtol}`, `${selected.rtol}`]], selected.rtol ?? "");
      toolbar.hidden = !others.length;
      if (!entry) {
        overlays.hidden = true;
        return others.length
          ? say("", "Choose run B", "A is the run above. Both are overlaid, with the first step and layer that differ.")
          : say("", "There is only one run here", "Point --logdir at a directory above the output of two runs.");
      }
      if (subjectChanged(selected.run, entry.id, selected.rtol)) [diff, isRefused] = [null, false];
      if (!diff && !isRefused) say("", "Comparing…", "Every row of both runs is read.");
      /** @type {import("./api.js").Run} */
      const b = await get("run", { run: entry.id, rank: entry.ranks.find((rank) => rank === run.rank) });
      const ends = [run.all_steps ?? [], b.all_steps ?? []].flat();
      const range = stepSpan(selected.steps ?? (ends.length ? [Math.min(...ends), Math.max(...ends)] : [0, 1]));
      const sides = [
        { ...context, range },
        { ...context, run: b, selected: { ...selected, run: entry.id } },
      ];
      if (!diff) await draw(sides);
      /** @type {Diff | Refused} */
      const found = await get("diff", { run: selected.run, other: entry.id, rtol: selected.rtol }).catch((error) => {
        if (error instanceof Refused) return error;
        throw error;
      });
      isRefused = found instanceof Refused;
      if (found instanceof Refused)
        return say("warning", "The runs are overlaid, but cannot be compared", found.message);
      diff = found;
      if (verdictChanged(found.verdict, found.extent, found.caveats))
        verdict.replaceChildren(...finding(found, selection));
      await draw(sides);
    },
  };
}

/**
 * @param {(Line | undefined)[]} lines Of A and B.
 * @returns {Lines["series"]}
 */
function pair(lines) {
  const none = { step: [], low: [], high: [], non_finite: { NaN: [], Inf: [], "-Inf": [] } };
  return lines.map((line, side) => ({ name: "AB"[side], line: line ?? none, isDashed: side === 1 }));
}

/**
 * @param {string} title
 * @param {import("./api.js").Place} place
 * @param {string | null} wanted
 * @param {{panels: import("./api.js").Panel[]}[]} answers
 * @returns {Lines[]}
 */
function layerChart(title, { kind, layer }, wanted, answers) {
  const lines = answers.map(({ panels }) => panels.find((panel) => panel.kind === kind)?.lines ?? {});
  const ops = lines.flatMap(Object.keys);
  const op = ops.find((one) => one === wanted) ?? ops[0];
  const subject = `${layerTitle(layer)} · ${kindTitle(kind)} · ${op}`;
  return op ? [{ title, subject, series: pair(lines.map((own) => own[op])) }] : [];
}

/** @param {Diff["growth"]} growth */
function growthChart(growth) {
  const series = /** @type {const} */ (["largest", "median"]).map((name) => {
    const finite = growth.filter((one) => typeof one[name] === "number");
    const values = finite.map((one) => Number(one[name]));
    const where = (/** @type {string} */ state) => growth.filter((one) => one[name] === state).map(({ step }) => step);
    const non_finite = { NaN: where("nan"), Inf: where("inf"), "-Inf": [] };
    return { name, line: { step: finite.map(({ step }) => step), low: values, high: values, non_finite } };
  });
  return { title: "Relative difference of the rows that differ", series };
}

/**
 * @param {Diff} diff
 * @param {Selection} selection
 */
function finding({ parted, first, places, verdict, extent, caveats }, selection) {
  const [[title, values], ...rest] = verdict;
  const lists = Object.entries(caveats).map(([name, sentences]) => notes(name, sentences));
  for (const list of lists) if (list) list.open = false;
  const text = [...rest.flat(), ...extent].join(" ");
  if (!parted || !first || !places) return [statusBanner("healthy", title, text), ...lists];
  const { step, rank } = first;
  const onclick = () => selection.jumpTo({ step, rank, place: places[0], call: null }, "heatmap");
  const words = element(
    "div",
    {},
    element("h2", {}, title),
    element("p", {}, values),
    element("p", { class: "muted" }, text),
  );
  return [alertBanner(words, "Show in A's heatmap", onclick), ...lists];
}
