/** Labelled form controls. Each has its `element`, and `show` for the value that the selection gives it. */

import { changeDetector, element } from "./dom.js";

const TYPING_PAUSE_MS = 150;

/**
 * @param {string} label
 * @param {(value: string) => void} onPick
 * @param {{isLabelShown?: boolean}} [options]
 */
export function picker(label, onPick, { isLabelShown = true } = {}) {
  const select = element("select", { "aria-label": label, onchange: () => (chosenChanged(), onPick(select.value)) });
  const [optionsChanged, chosenChanged] = [changeDetector(), changeDetector()];
  return {
    element: element("label", { class: "field" }, isLabelShown ? element("span", {}, label) : "", select),
    /**
     * @param {[value: string, text: string][]} options
     * @param {string} chosen
     */
    show(options, chosen) {
      const isNew = optionsChanged(options);
      if (isNew) select.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
      if (chosenChanged(chosen) || isNew) select.value = chosen;
    },
  };
}

/**
 * For a picker whose values are their own text.
 * @param {(string | number)[]} values
 * @returns {[string, string][]}
 */
export function plainOptions(values) {
  return values.map((value) => [`${value}`, `${value}`]);
}

/**
 * @param {string} label
 * @param {string} placeholder
 * @param {(text: string) => void} onSearch Called when the typing pauses.
 */
export function searchBox(label, placeholder, onSearch) {
  let timer = 0;
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => ((timer = 0), onSearch(input.value)), TYPING_PAUSE_MS);
  };
  const input = element("input", { type: "search", "aria-label": label, placeholder, maxlength: "200", oninput });
  return {
    element: input,
    /** @param {string} text */
    show(text) {
      if (!timer && document.activeElement !== input) input.value = text;
    },
  };
}

/**
 * For a whole number from 0, or none.
 * @param {string} label
 * @param {(value: number | null) => void} onChange
 * @param {string} [name] For a screen reader, where the label says too little.
 */
export function numberBox(label, onChange, name = label) {
  const changed = changeDetector();
  const onchange = () => {
    changed();
    onChange(input.value === "" ? null : Math.min(Math.max(Math.round(input.valueAsNumber), 0), 1e15 - 1));
  };
  const input = element("input", { type: "number", min: "0", "aria-label": name, onchange });
  return {
    element: element("label", { class: "field" }, element("span", {}, label), input),
    /**
     * @param {number | null} value
     * @param {number} [otherwise] What holds while it is empty.
     */
    show(value, otherwise) {
      input.placeholder = `${otherwise ?? ""}`;
      if (changed(value)) input.value = `${value ?? ""}`;
    },
  };
}

/**
 * @param {string} label
 * @param {(isOn: boolean) => void} onChange
 */
export function checkBox(label, onChange) {
  const input = element("input", { type: "checkbox", onchange: () => onChange(input.checked) });
  return { element: element("label", { class: "check" }, input, label), input };
}
