// Traffic over time.

import { byId, number, percent, setText } from "./dom.js";

/** @typedef {import("./api.js").Sample} Sample */

const KINDS = /** @type {const} */ (["passed", "refused", "failed"]);
const MARGIN = { left: 48, right: 4, top: 10, bottom: 20 };
const MINUTE = 60_000;

/**
 * Requests per second between two samples of running totals.
 * @param {Sample} from
 * @param {Sample} to
 * @returns {Sample}
 */
function rates(from, to) {
  const seconds = Math.max(to.time - from.time, 1000) / 1000;
  const rate = (/** @type {typeof KINDS[number]} */ kind) => (to[kind] - from[kind]) / seconds;
  return { time: to.time, passed: rate("passed"), refused: rate("refused"), failed: rate("failed") };
}

/** @param {Sample[]} samples */
export function showTraffic(samples) {
  const [from, to] = [samples.at(-4) ?? samples[0], samples.at(-1)];
  if (!from || !to) return;
  const now = rates(from, to);
  for (const kind of KINDS) setText(kind, number(now[kind]));
  setText("share", percent(now.refused, now.passed + now.refused + now.failed));
  const points = samples.slice(1).map((sample, at) => rates(samples[at] ?? sample, sample));
  draw(points, to.time);
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {...(Node | string)} children
 */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children);
  return made;
}

/**
 * The least round step of which four reach `peak`.
 * @param {number} peak
 */
function gridStep(peak) {
  const least = Math.max(peak / 4, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 1.5, 2, 2.5, 3, 4, 5, 6, 8].find((factor) => factor * power >= least) ?? 10);
}

/**
 * @param {Sample[]} points
 * @param {number} end
 */
function draw(points, end) {
  const chart = byId("chart", SVGSVGElement);
  const [right, bottom] = [chart.clientWidth - MARGIN.right, chart.clientHeight - MARGIN.bottom];
  const span = Math.min(Math.max(end - (points[0]?.time ?? end), MINUTE), 10 * MINUTE);
  const shown = points.filter(({ time }) => time <= end && time >= end - span);
  const step = gridStep(Math.max(...shown.flatMap((point) => KINDS.map((kind) => point[kind]))));
  const x = (/** @type {number} */ time) => right - ((end - time) / span) * (right - MARGIN.left);
  const y = (/** @type {number} */ rate) => bottom - (rate / (4 * step)) * (bottom - MARGIN.top);
  const clock = (/** @type {number} */ time) => new Date(time).toLocaleTimeString("en-GB");
  const shapes = [];

  for (const rate of [0, 1, 2, 3, 4].map((steps) => steps * step)) {
    shapes.push(shape("line", { x1: MARGIN.left, x2: right, y1: y(rate), y2: y(rate) }));
    shapes.push(shape("text", { x: MARGIN.left - 8, y: y(rate) + 4, "text-anchor": "end" }, number(rate)));
  }
  const tick = [10, 30, 60, 120].map((seconds) => seconds * 1000).find((tick) => x(end) - x(end - tick) > 110) ?? span;
  for (let time = Math.ceil((end - span) / tick) * tick; x(time) < right - 30; time += tick) {
    shapes.push(shape("text", { x: x(time), y: bottom + 16, "text-anchor": "middle" }, clock(time)));
  }
  for (const kind of KINDS.filter((kind) => shown.some((point) => point[kind] > 0))) {
    const line = shown.map((point) => `${x(point.time)},${y(point[kind])}`).join(" ");
    const area = `${x(shown[0]?.time ?? end)},${bottom} ${line} ${right},${bottom}`;
    shapes.push(shape("polygon", { class: kind, points: area }), shape("polyline", { class: kind, points: line }));
  }
  const width = x(end) - x(end - 2000);
  for (const { time, passed, refused } of shown) {
    const tip = shape("title", {}, `${clock(time)}: ${number(passed)} allowed, ${number(refused)} refused per second`);
    shapes.push(shape("rect", { x: x(time) - width / 2, width, y: MARGIN.top, height: bottom - MARGIN.top }, tip));
  }
  chart.replaceChildren(...shapes);
}
