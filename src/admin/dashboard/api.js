// The admin API, and the shapes of its answers.

/**
 * @typedef {{time: number, passed: number, refused: number, failed: number}} Sample
 * @typedef {Record<"allowed" | "delayed" | "limited" | "blocked" | "exempt" | "shadowed", number>} Decisions
 * @typedef {{limit?: string, concurrency?: number}} Tier
 * @typedef {{name: string, file: string, action: string, shadow: boolean, key?: string[], overrides?: Tier[]}} RuleHead
 * @typedef {RuleHead & Tier} Rule
 * @typedef {{used: number, limit: number, remaining: number, reset: number, banned_for: number}} Usage
 * @typedef {{top: {key: string, count: number}[], partial: boolean}} Ranking
 *
 * @typedef {object} Status
 * @property {string} version
 * @property {boolean} ready
 * @property {number} connections
 * @property {number} queued
 * @property {number} reloads
 * @property {string | null} reload_error
 * @property {{up: boolean, redis: string | null, error: string | null, gateways: number}} store
 * @property {Sample[]} timeline
 * @property {Record<string, Decisions>} decisions
 */

const TOKEN = "penstock-token";
const PATIENCE_MS = 10_000;

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} detail
   */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/**
 * The token lasts as long as the tab.
 * @param {string} token
 */
export function useToken(token) {
  // A header is bytes, and `fetch` takes each as one character.
  sessionStorage.setItem(TOKEN, String.fromCharCode(...new TextEncoder().encode(token)));
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/**
 * @param {string} method
 * @param {string} route
 */
async function call(method, route) {
  const headers = new Headers(hasToken() ? { authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {});
  const response = await fetch(`api/${route}`, { method, headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 204) return null;
  const body = await response.json();
  if (!response.ok) throw new Refusal(response.status, body.detail);
  return body;
}

/** @type {() => Promise<Status>} */
export const status = () => call("GET", "status");
/** @type {() => Promise<{rules: Rule[]}>} */
export const rules = () => call("GET", "rules");
/** @type {(query: URLSearchParams) => Promise<Ranking>} */
export const ranking = (query) => call("GET", `top?${query}`);
/** @type {(query: URLSearchParams) => Promise<Usage>} */
export const usage = (query) => call("GET", `usage?${query}`);
/** @type {(query: URLSearchParams) => Promise<null>} */
export const reset = (query) => call("DELETE", `usage?${query}`);

/** @param {unknown} error */
export const reason = (error) => (error instanceof Error ? error.message : String(error));
