/** Builds elements. Strings only ever become text nodes, so no name or message is read as markup. */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | boolean | ((event: any) => void)>} [attributes] A function listens: `onclick`.
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice("on".length), value);
    else if (typeof value === "boolean") node.toggleAttribute(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

/**
 * Tells whether its arguments differ from those of its last call. Rebuilding what has not changed would lose
 * focus, close menus, and make a screen reader repeat itself.
 */
export function changeDetector() {
  let last = "";
  /** @param {unknown[]} values */
  return (...values) => last !== (last = JSON.stringify(values));
}

/**
 * A labelled drop-down list.
 * @param {string} label
 * @param {(value: string) => void} onPick
 */
export function picker(label, onPick) {
  const select = element("select", { "aria-label": label, onchange: () => onPick(select.value) });
  const changed = changeDetector();
  return {
    element: element("label", { class: "field" }, element("span", {}, label), select),
    /**
     * @param {[value: string, text: string][]} options
     * @param {string} chosen
     */
    show(options, chosen) {
      if (!changed(options, chosen)) return;
      select.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
      select.value = chosen;
    },
  };
}
