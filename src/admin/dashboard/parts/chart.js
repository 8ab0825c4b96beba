// Traffic over time, and use by day.

import { element, shape } from "../dom.js";
import { clock, number } from "../format.js";

/** @import {Step} from "../api.js" */
/** @typedef {"passed" | "refused" | "failed" | "errors"} Kind */

const STEP_SECONDS = 2;
/** The drawing is this many units each way, and is stretched to its box. */
const SIZE = 1000;
const MINUTE = 60_000;
/** The current rates are taken over this many steps. */
const RECENT = 4;

/**
 * Requests per second.
 * @param {Step[]} steps
 */
function rates(steps) {
  const rate = (/** @type {0 | 1 | 2 | 3} */ kind) => steps.reduce((sum, { counts }) => sum + counts[kind], 0) / STEP_SECONDS / (steps.length || 1);
  return { time: steps.at(-1)?.time ?? 0, passed: rate(0), refused: rate(1), failed: rate(2), errors: rate(3) };
}

/** @param {Step[]} steps */
export const currentRates = (steps) => rates(steps.slice(-RECENT));

/**
 * @param {string} label
 * @param {string} value
 * @param {string} unit
 * @param {string} [tone] that of its line in the chart
 */
export function figure(label, value, unit, tone) {
  const name = element("dt", tone ? `dot ${tone}` : "", label);
  return element("div", "", name, element("dd", "", value, element("span", "unit", unit)));
}

/**
 * The least round number that reaches `peak` and has a round half.
 * @param {number} peak
 */
function ceiling(peak) {
  const power = 10 ** Math.floor(Math.log10(Math.max(peak, 1)));
  return power * ([1, 2, 3, 4, 6, 8].find((factor) => factor * power >= peak) ?? 10);
}

/**
 * @param {Step[]} steps
 * @param {Partial<Record<Kind, string>>} labels the lines to draw
 */
export function chart(steps, labels) {
  const kinds = /** @type {Kind[]} */ (Object.keys(labels));
  const points = steps.map((step) => rates([step]));
  const end = points.at(-1)?.time ?? Date.now();
  const span = Math.max(end - (points[0]?.time ?? end), MINUTE);
  const top = ceiling(Math.max(0, ...points.flatMap((point) => kinds.map((kind) => point[kind]))));
  const x = (/** @type {number} */ time) => Math.round(SIZE - ((end - time) / span) * SIZE);
  const y = (/** @type {number} */ rate) => Math.round(SIZE - (rate / top) * SIZE);

  const lines = kinds.filter((kind) => points.some((point) => point[kind] > 0)).flatMap((kind) => {
    const line = points.map((point) => `${x(point.time)},${y(point[kind])}`).join(" ");
    const area = `${x(points[0]?.time ?? end)},${SIZE} ${line} ${SIZE},${SIZE}`;
    return [shape("polygon", { class: kind, points: area }), shape("polyline", { class: kind, points: line })];
  });
  const width = ((STEP_SECONDS * 1000) / span) * SIZE;
  const tips = points.map((point) => {
    const text = [clock(point.time), ...kinds.map((kind) => `${labels[kind]}: ${number(point[kind])}/s`)].join("\n");
    return shape("rect", { x: x(point.time) - width / 2, width, y: 0, height: SIZE }, shape("title", {}, text));
  });

  return framed("Requests per second over time", [top, top / 2, 0].map(number), [end - span, end - span / 2, end].map(clock), [...lines, ...tips]);
}

/**
 * @param {string} label
 * @param {{name: string, value: number, tip: string}[]} bars
 * @param {(value: number) => string} format
 */
export function barChart(label, bars, format) {
  const [top, width] = [ceiling(Math.max(0, ...bars.map(({ value }) => value))), SIZE / bars.length];
  const shapes = bars.flatMap(({ value, tip }, at) => [
    shape("path", { class: "passed", d: `M${(at + 0.15) * width},${SIZE}v${(-value / top) * SIZE}h${0.7 * width}V${SIZE}z` }),
    shape("rect", { x: at * width, width, y: 0, height: SIZE }, shape("title", {}, tip)),
  ]);
  return framed(label, [top, top / 2, 0].map(format), [bars[0], bars[bars.length >> 1], bars.at(-1)].map((bar) => bar?.name ?? ""), shapes);
}

/**
 * @param {string} label
 * @param {string[]} heights the marks on the left, from the top down
 * @param {string[]} times the marks below
 * @param {Element[]} shapes
 */
function framed(label, heights, times, shapes) {
  const grid = [0, SIZE / 2, SIZE].map((y) => shape("line", { x1: 0, x2: SIZE, y1: y, y2: y }));
  const box = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  const axis = (/** @type {string} */ name, /** @type {string[]} */ marks) =>
    element("div", { class: name, "aria-hidden": "true" }, ...marks.map((mark) => element("span", "", mark)));
  return element("div", "chart", axis("rates", heights), shape("svg", box, ...grid, ...shapes), axis("times", times));
}
