/** All that was recorded of one module, on one axis of steps, beside the list of the modules. */

import { chartSource } from "./api.js";
import { picker, plainOptions, searchBox } from "./controls.js";
import { changeDetector, element, keyed } from "./dom.js";
import { rowList } from "./row_list.js";
import { tensorRow } from "./tensor_row.js";
import { counted, layerTitle, whole } from "./words.js";

/**
 * @typedef {import("./api.js").Module} Module
 * @typedef {import("./selection.js").Selection} Selection
 */

const OWNERS = { activation: "Activation", parameter: "Parameter", buffer: "Buffer" };

/**
 * @param {Selection} selection
 * @returns {import("./index.js").View}
 */
export function layerView(selection) {
  const source = chartSource("module");
  const moved = changeDetector();
  /** @type {Module} */
  let shown;
  const search = searchBox("Filter modules", "Filter modules", (moduleSearch) => selection.set({ moduleSearch }));
  const list = rowList((row) => selection.set({ place: shown.modules[row].place, call: null }));
  const count = element("p", { class: "muted" });
  const modules = element(
    "nav",
    { class: "card modules", "aria-label": "Modules" },
    search.element,
    list.element,
    count,
  );

  const [name, type] = [element("code"), element("span", { class: "muted" })];
  const choices = tensorChoices(selection);
  const statistics = picker("Statistic", (statistic) => selection.set({ statistic }));
  const top = element(
    "div",
    { class: "toolbar" },
    element("h2", {}, name, " ", type),
    choices.element,
    statistics.element,
  );
  const [stack, empty] = [element("div", { class: "tensor-rows" }), element("p", { class: "empty" })];
  const rows = keyed(stack, (kind) => tensorRow(selection, kind));
  const content = element("section", { class: "card module", "aria-label": "Layer" }, top, empty, stack);

  return {
    element: element("div", { class: "layer-view" }, modules, content),
    async update(context) {
      const { place, moduleSearch, statistic, op, jumps } = context.selected;
      shown = await source(context, { ...place, search: moduleSearch, rank: null, first: null, last: null });
      const chosen = shown.modules.findIndex(({ module }) => module === shown.module);
      search.show(moduleSearch);
      list.show(
        "Modules",
        shown.modules.map(({ module }) => ({ text: layerTitle(module) })),
        chosen,
      );
      if (moved(shown.module, jumps)) list.reveal(chosen);
      count.textContent = listed(shown, moduleSearch);
      [name.textContent, type.textContent] = [layerTitle(shown.module ?? ""), shown.type ?? ""];
      top.hidden = !shown.tensors.length;
      empty.textContent = shown.tensors.length
        ? ""
        : place
          ? "Choose a module in the list."
          : "No module was recorded yet.";

      const ofTensors = shown.tensors.filter(({ of }) => of !== "module").flatMap(({ kind }) => shown.ops[kind]);
      const ops = [...new Set(ofTensors)];
      const wanted = ops.find((one) => one === (statistic ?? op)) ?? ops[0];
      statistics.element.hidden = !ops.length;
      statistics.show(plainOptions(ops), wanted);
      const tensors = choices.choose(shown, place);
      const parts = rows(tensors.map(({ kind }) => kind));
      await Promise.all(
        tensors.map(({ kind, of, layer }, at) => {
          const own = shown.ops[kind];
          return parts[at].update(
            context,
            layer,
            ownName(shown.module, layer),
            of === "module" ? own : [own.includes(wanted) ? wanted : own[0]],
          );
        }),
      );
    },
  };
}

/**
 * @param {string | null} module
 * @param {string} layer
 */
function ownName(module, layer) {
  return layer.slice(module?.length).replace(/^[.:]/, "");
}

/**
 * @param {Module} module
 * @param {string} search
 */
function listed({ modules, matched }, search) {
  if (!matched && search) return "No module has every word in its name.";
  return modules.length < matched
    ? `${whole(modules.length)} of ${whole(matched)}: filter for the rest`
    : counted(matched, "module");
}

/**
 * Which of a module's activations, parameters and buffers is shown. The latest choice is the selection's layer.
 * @param {Selection} selection
 */
function tensorChoices(selection) {
  /** @type {Module["tensors"]} */
  let shown = [];
  /** @type {Record<string, string>} */
  const chosen = {};
  const pickers = Object.entries(OWNERS).map(([owner, label]) => {
    const onPick = (/** @type {string} */ layer) => {
      const kind = shown.find(({ of, layers }) => of === owner && layers.includes(layer))?.kind ?? "";
      selection.set({ place: { kind, layer } });
    };
    return { owner, ...picker(label, onPick) };
  });
  return {
    element: element("div", { class: "toolbar" }, ...pickers.map((one) => one.element)),
    /**
     * @param {Module} module
     * @param {import("./api.js").Place | null} place
     */
    choose({ module, tensors }, place) {
      shown = tensors;
      for (const { owner, element, show } of pickers) {
        const layers = [...new Set(tensors.filter(({ of }) => of === owner).flatMap(({ layers }) => layers))];
        const usual = layers.find((layer) => /\.(output(_0)?|weight)$/.test(`.${layer}`)) ?? layers[0];
        chosen[owner] = [place?.layer, chosen[owner]].find((layer) => layers.includes(layer ?? "")) ?? usual;
        element.hidden = !layers.length;
        show(
          layers.map((layer) => [layer, ownName(module, layer)]),
          chosen[owner],
        );
      }
      return tensors.flatMap(({ kind, of, layers }) => {
        const layer = of === "module" ? layers[0] : chosen[of];
        return layers.includes(layer) ? [{ kind, of, layer }] : [];
      });
    },
  };
}
