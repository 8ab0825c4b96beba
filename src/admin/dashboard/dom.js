// Building the page. Text only ever becomes text nodes, so nothing that a client sends can be markup.

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
export function byId(id, type) {
  const found = document.getElementById(id);
  if (found instanceof type) return found;
  throw new Error(`the page has no #${id}`);
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/**
 * @param {string} id
 * @param {string} text
 */
export function setText(id, text) {
  byId(id, HTMLElement).textContent = text;
}

/**
 * Leaves equal contents alone, so that polling keeps a selection and repeats nothing to a screen reader.
 * @param {string} id
 * @param {Element[]} children
 */
export function fill(id, children) {
  const parent = byId(id, HTMLElement);
  const same = (/** @type {Element} */ child, /** @type {number} */ at) => child.isEqualNode(parent.children.item(at));
  if (children.length !== parent.children.length || !children.every(same)) parent.replaceChildren(...children);
}

/**
 * @param {number} share from 0 to 1
 * @param {string} tone
 */
export function bar(share, tone) {
  const filled = element("div", "");
  filled.style.width = `${Math.min(share, 1) * 100}%`;
  return element("div", `bar ${tone}`, filled);
}

/** @param {number} value */
export function number(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  return whole > 0 ? `${number((100 * part) / whole)}%` : "–";
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.ceil(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.ceil(seconds / 3600)} h` : `${Math.ceil(seconds / 86400)} days`;
}

/**
 * Spells out characters that would be invisible, or would reorder the text around them.
 * @param {string} text
 */
export function visible(text) {
  return text.replace(/[\p{Cc}\p{Cf}]/gu, (hidden) => `\\u{${hidden.codePointAt(0)?.toString(16)}}`);
}
