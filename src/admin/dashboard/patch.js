// Brings the page up to date in place, so that a refresh keeps the focus, the selection and what was typed.

/**
 * An element with `data-key` stays the same element wherever it moves. The others are paired in their order.
 * @param {Element} parent
 * @param {import("./dom.js").Child[]} children
 */
export function patch(parent, children) {
  const unused = new Map();
  for (const old of parent.childNodes) unused.set(kindOf(old), [...(unused.get(kindOf(old)) ?? []), old]);
  const wanted = children.flatMap((child) => {
    if (!child) return [];
    const fresh = typeof child === "string" ? new Text(child) : child;
    const old = unused.get(kindOf(fresh))?.shift();
    if (old) update(old, fresh);
    return [old ?? fresh];
  });
  for (const old of [...unused.values()].flat()) old.remove();

  let next = parent.firstChild;
  for (const node of wanted) {
    // Moving a node would end its selection and its focus, so the others move around it.
    const stays = node === next || (node.parentNode === parent && isInUse(node));
    if (stays) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Node} node */
const kindOf = (node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;

/** @param {Node} node */
const isInUse = (node) => node.contains(document.activeElement) || isSelected(node);

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return selection?.isCollapsed === false && selection.containsNode(node, true);
}

/**
 * @param {Node} old
 * @param {Node} fresh
 */
function update(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue && !isSelected(old)) old.nodeValue = fresh.nodeValue;
    return;
  }
  // It is the reader who opens a `details`.
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name !== "style" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) {
    Object.assign(old, { onclick: fresh.onclick, oninput: fresh.oninput, onsubmit: fresh.onsubmit });
    // The page's security policy forbids setting the attribute.
    if (fresh.hasAttribute("style")) old.style.cssText = fresh.style.cssText;
  }
  // A control that follows the address shows what that says, but not while it is being typed into.
  const value = "value" in fresh && fresh.hasAttribute("data-follows") && old !== document.activeElement && { value: fresh.value };
  patch(old, [...fresh.childNodes]);
  Object.assign(old, value);
}
