// The address bar holds the view, as in `#/client?field=account&value=acme`.

/**
 * @typedef {object} Context What every view is given.
 * @property {Record<string, string>} params
 * @property {import("./api.js").Status} status
 * @property {Map<string, import("./api.js").Rule>} rules
 */

export function current() {
  const [, view = "", query = ""] = /^#\/([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  return { view, params: Object.fromEntries(new URLSearchParams(query)) };
}

/**
 * @param {string} view
 * @param {Record<string, string>} params those that are empty are left out
 */
export function address(view, params = {}) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return `#/${view}${query && `?${query}`}`;
}

/**
 * The current view with other parameters.
 * @param {Record<string, string>} changes
 */
export function varied(changes) {
  const { view, params } = current();
  return address(view, { ...params, ...changes });
}

/** Asks for the view to be loaded again now. */
export const refresh = () => dispatchEvent(new Event("refresh"));

/**
 * The attributes of a control that sets one parameter of the view. Back then leaves the page, and takes back no letter.
 * @param {string} name
 * @param {Record<string, string>} [others] what else changes with it
 */
export function following(name, others = {}) {
  const oninput = (/** @type {Event} */ { target }) => {
    history.replaceState(history.state, "", varied({ ...others, [name]: /** @type {HTMLInputElement} */ (target).value }));
    refresh();
  };
  return { "data-follows": true, oninput };
}
