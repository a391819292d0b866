/** Builds elements. Strings only ever become text nodes, so no name or message is read as markup. */

import { whole } from "./words.js";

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
 * Keeps one part for each key in a container, so that a chart is redrawn and not rebuilt.
 * @template {{element: HTMLElement, dispose?: () => void}} Part
 * @param {HTMLElement} container
 * @param {(key: string) => Part} make
 * @returns {(keys: string[]) => Part[]}
 */
export function keyed(container, make) {
  /** @type {Map<string, Part>} */
  let parts = new Map();
  return (keys) => {
    const next = new Map(keys.map((key) => [key, parts.get(key) ?? make(key)]));
    for (const [key, part] of parts) {
      if (next.has(key)) continue;
      part.dispose?.();
      part.element.remove();
    }
    parts = next;
    return [...parts.values()].map((part, at) => {
      if (container.children[at] !== part.element) container.insertBefore(part.element, container.children[at] ?? null);
      return part;
    });
  };
}

/**
 * A verdict that is no incident.
 * @param {"" | "healthy" | "warning" | "error"} tone
 * @param {string} title
 * @param {string} text
 */
export function statusBanner(tone, title, text) {
  const content = element("div", {}, element("h2", {}, title), element("p", { class: "muted" }, text));
  return element("div", { class: `banner ${tone}`, role: "status" }, content);
}

/**
 * A verdict that names a place, with a button that leads there.
 * @param {HTMLElement} content
 * @param {string} action
 * @param {() => void} onclick
 */
export function alertBanner(content, action, onclick) {
  return element("div", { class: "banner error", role: "alert" }, content, element("button", { onclick }, action));
}

/**
 * What qualifies a verdict. A long list starts folded.
 * @param {string} title
 * @param {string[]} sentences
 * @param {number} [count] Where only the first are given.
 */
export function notes(title, sentences, count = sentences.length) {
  if (!count) return "";
  const more = count > sentences.length ? [`…and ${whole(count - sentences.length)} more.`] : [];
  const items = element("ul", {}, ...[...sentences, ...more].map((text) => element("li", {}, text)));
  const summary = element("summary", {}, `${title} (${whole(count)})`);
  return element("details", { class: "caveat", open: count <= 3 }, summary, items);
}
