// Back and Forward return to where the reader was. The browser can't do that, since a view is drawn only once it has loaded.

const MOST_REMEMBERED = 200;

/** @type {Map<number, number>} */
const positions = new Map();
/** The entry of the history whose view is on the page. */
let shown = 0;

history.scrollRestoration = "manual";
addEventListener("scroll", () => shown === history.state && positions.set(shown, scrollY), { passive: true });

/**
 * Call it when the view for the current address is on the page.
 * @param {boolean} isAnotherPage
 */
export function restoreScroll(isAnotherPage) {
  if (history.state === null) history.replaceState(Math.random(), "");
  if (shown === history.state) return;
  shown = history.state;
  positions.set(shown, positions.get(shown) ?? (isAnotherPage ? 0 : scrollY));
  scrollTo(0, positions.get(shown) ?? 0);
  for (const oldest of [...positions.keys()].slice(0, -MOST_REMEMBERED)) positions.delete(oldest);
}
