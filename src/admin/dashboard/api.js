// The admin API, and the shapes of its answers.

/**
 * @typedef {{time: number, counts: [passed: number, refused: number, failed: number, errors: number]}} Step
 * @typedef {"usd_micro" | undefined} Unit
 * @typedef {Record<string, string[]>[]} Condition
 * @typedef {{limit?: string, concurrency?: number}} Allowance
 * @typedef {Allowance & {when: Condition, cost?: unknown}} Override
 * @typedef {{name: string, file: string, line?: number, action: string, shadow: boolean, unit?: Unit}} RuleHead
 * @typedef {{match?: Condition, unless?: Condition, key?: string[], overrides?: Override[], on_failure?: string, scope?: string}} RuleTerms
 * @typedef {RuleHead & RuleTerms & Allowance & Record<string, unknown>} Rule
 * @typedef {{top: {key: string, count: number, id?: string}[], partial: boolean}} Ranking
 * @typedef {{field: string, value: string | null, reason: string | null, banned_for: number}} BanTerms
 * @typedef {BanTerms & {rule: string | null, id?: string}} Ban
 * @typedef {{account: string | null, model: string | null, calls: number, tokens: number[]}} Calls
 * @typedef {Calls & {cost?: number, units: Record<string, number>}} Spending
 * @typedef {{used: number, limit: number, remaining: number, reset: number, credits: number, debt: number, banned_for: number}} Usage
 * @typedef {Usage & {override: number | null, last_refused: boolean, refuses: boolean, cost: number, unit?: Unit}} Tier
 * @typedef {{name: string, applies: boolean, action: string, shadow: boolean, reason?: string}} Finding
 * @typedef {{key: string, id: string, limit: string, cost: number, unit?: Unit, override: number | null}} Charge
 * @typedef {{limit: string | null, times: number | null, reason: string | null, ends_in: number, in_force: boolean}} Change
 * @typedef {Change & {rule: string, key: string | null, id: string}} ClientOverride
 * @typedef {{id: string, parent: string | null, fields: Record<string, string>, created: string}} Account
 * @typedef {{created: string, expires: string | null, last_used: string | null}} KeyTimes
 * @typedef {KeyTimes & {id: string, name: string | null, last_characters: string | null, fields: Record<string, string>}} Key
 * @typedef {{time: string, kind: string, amount: number, balance: number, reason: string | null}} LedgerEntry
 * @typedef {"account" | "parent" | "model" | "server"} Dimension
 * @typedef {{requests: number, refused: number, input_tokens: number, cached_tokens: number, cache_write_tokens: number, output_tokens: number, cost?: number}} Use
 * @typedef {Use & Partial<Record<Dimension | "period_start", string | null>> & {units: Record<string, number>}} HistoryRow
 * @typedef {{rules_digest: string, accounts_digest: string | null, last_reload_error: string | null, accounts_error: string | null}} Running
 * @typedef {Running & {name: string, id: string, version: string, started: string}} Gateway
 * @typedef {{gateways: Gateway[], silent: number, partial: boolean}} Fleet
 * @typedef {{name: string | null, is_resting: boolean, paused_for: number, quotas: {unit: string, limit: number, remaining: number}[]}} Model
 * @typedef {{in_flight: number, is_resting: boolean, models: Model[]}} Load
 * @typedef {{name: string, is_backup: boolean, capacity: string[], up: boolean, load: Load | null}} Server
 * @typedef {{limit: number | null, priorities: Record<string, {in_flight: number, waiting: number, shed: number}>}} Queue
 * @typedef {{gateway: string, name: string, capacity: string[], queue: Queue | null, servers: Server[]}} Upstream
 *
 * @typedef {object} Status
 * @property {string} id
 * @property {Fleet} fleet
 * @property {boolean} keeps_accounts
 * @property {boolean} keeps_history
 * @property {string} version
 * @property {number} time
 * @property {boolean} ready
 * @property {boolean} may_change
 * @property {boolean} has_accounts
 * @property {number} connections
 * @property {number} queued
 * @property {number} reloads
 * @property {string | null} reload_error
 * @property {string | null} accounts_error
 * @property {string | null} lookup_error
 * @property {string | null} catalogue_error
 * @property {string[]} awaiting_restart
 * @property {string[]} stranded_credits
 * @property {{folder_error: string | null, kafka: {unsent_files: number, error: string | null} | null} | null} usage
 * @property {{up: boolean, redis: string | null, error: string | null, gateways: number, on_failure: string}} store
 * @property {string | null} database_error
 * @property {Step[]} timeline
 * @property {Record<string, [passed: number, refused: number]>} totals
 *
 * @typedef {object} Refusal
 * @property {number} time
 * @property {number} count
 * @property {string} gateway
 * @property {string} [upstream]
 * @property {string | null} rule
 * @property {boolean} shadow
 * @property {string} reason
 * @property {string} request
 * @property {string | null} ip
 * @property {string | null} user
 * @property {string | null} account
 * @property {string | null} id
 * @property {string | null} key
 *
 * @typedef {object} Counter
 * @property {string} rule
 * @property {boolean} shadow
 * @property {string} id
 * @property {string | null} key
 * @property {boolean} is_own
 * @property {boolean} refusing
 * @property {boolean} refusing_some_keys
 * @property {ClientOverride | null} overridden
 * @property {boolean} has_overage
 * @property {boolean} limit_is_certain
 * @property {Tier[]} tiers
 *
 * @typedef {object} Client
 * @property {string} field
 * @property {string} value
 * @property {{field: string, prefix: string}} read_as
 * @property {boolean} is_known
 * @property {boolean} lookup_failed
 * @property {string[]} blocked_by
 * @property {{id: string, fields: Record<string, string>} | null} account
 * @property {Counter[] | null} counters
 * @property {Ban[]} bans
 * @property {Refusal[]} refusals
 *
 * @typedef {object} Explanation
 * @property {string} ip
 * @property {string | null} user
 * @property {string | null} [account]
 * @property {string} [account_error]
 * @property {string | null} upstream
 * @property {string} action
 * @property {(Finding & Partial<Charge> & {also?: Charge})[]} rules
 *
 * @typedef {{status: number, rule: string | null, detail: string | null, retry_after: number | null}} Outcome
 * @typedef {Outcome & {explanation: Explanation, text: string, warning: string | null}} Explained
 */

const TOKEN = "penstock-token";
/** The status waits for no store this long, so a gateway that does is lost. */
const STATUS_TIMEOUT_MS = 5000;
const TIMEOUT_MS = 15_000;

/** An answer with an error status. */
export class Problem extends Error {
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
  sessionStorage.setItem(TOKEN, Array.from(new TextEncoder().encode(token), (it) => String.fromCharCode(it)).join(""));
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** Says whether there was one. */
export function forgetToken() {
  const hadOne = hasToken();
  sessionStorage.removeItem(TOKEN);
  return hadOne;
}

/**
 * @param {string} method
 * @param {string} route
 * @param {{query?: Record<string, string>, body?: object, timeout?: number}} options
 */
async function call(method, route, { query = {}, body, timeout = TIMEOUT_MS } = {}) {
  const token = sessionStorage.getItem(TOKEN);
  const response = await fetch(`api/${route}?${new URLSearchParams(query)}`, {
    method,
    headers: token === null ? {} : { authorization: `Bearer ${token}` },
    signal: AbortSignal.timeout(timeout),
    ...(body && { body: JSON.stringify(body) }),
  });
  if (response.status === 204) return null;
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({ detail: `The answer had status ${response.status}.` }));
  throw new Problem(response.status, problem.detail);
}

/** @type {(query: Record<string, string>) => Promise<Status>} */
export const status = (query) => call("GET", "status", { query, timeout: STATUS_TIMEOUT_MS });
/** @type {() => Promise<{rules: Rule[]}>} */
export const rules = () => call("GET", "rules");
/** @type {(query: Record<string, string>) => Promise<Ranking>} */
export const ranking = (query) => call("GET", "top", { query });
/** @type {(query: Record<string, string>) => Promise<{refusals: Refusal[]}>} */
export const refusals = (query) => call("GET", "refusals", { query });
/** @type {() => Promise<{spending: Spending[]}>} */
export const spending = () => call("GET", "spending");
/** @type {() => Promise<{bans: Ban[]}>} */
export const bans = () => call("GET", "bans");
/** @type {(body: {text: string, field?: string}) => Promise<{clients: Client[]}>} */
export const search = (body) => call("POST", "search", { body });
/** @type {(body: object) => Promise<Explained>} */
export const explain = (body) => call("POST", "explain", { body });
/** @type {(query: Record<string, string>) => Promise<null>} */
export const reset = (query) => call("DELETE", "usage", { query });
/** @type {(body: object) => Promise<{credits: number, debt: number, amount: number, applied: boolean, warning?: string}>} */
export const addCredits = (body) => call("POST", "credits", { body });
/** @type {(body: object) => Promise<Ban>} */
export const ban = (body) => call("PUT", "bans", { body });
/** @type {(query: Record<string, string>) => Promise<null>} */
export const liftBan = (query) => call("DELETE", "bans", { query });
/** @type {() => Promise<{overrides: ClientOverride[]}>} */
export const overrides = () => call("GET", "overrides");
/** @type {(body: object) => Promise<ClientOverride>} */
export const override = (body) => call("PUT", "overrides", { body });
/** @type {(query: Record<string, string>) => Promise<null>} */
export const endOverride = (query) => call("DELETE", "overrides", { query });
/** @type {() => Promise<{upstreams: Upstream[], partial: boolean}>} */
export const upstreams = () => call("GET", "upstreams");
/** @type {(query: Record<string, string>) => Promise<{entries: LedgerEntry[], next: number | null, note?: string, unit?: Unit}>} */
export const ledger = (query) => call("GET", "credits", { query });
/** @type {(query: Record<string, string>) => Promise<{rows: HistoryRow[], note?: string}>} */
export const history = (query) => call("GET", "history", { query, timeout: 4 * TIMEOUT_MS });

const ofAccount = (/** @type {string} */ id) => `accounts/${encodeURIComponent(id)}`;
/** @type {(query: Record<string, string>) => Promise<{accounts: Account[], next: string | null}>} */
export const accounts = (query) => call("GET", "accounts", { query });
/** @type {(id: string) => Promise<Account>} */
export const account = (id) => call("GET", ofAccount(id));
/** @type {(id: string, body: object) => Promise<Account>} */
export const makeAccount = (id, body) => call("PUT", ofAccount(id), { body });
/** @type {(id: string, body: object) => Promise<Account>} */
export const changeAccount = (id, body) => call("PATCH", ofAccount(id), { body });
/** @type {(id: string, query: Record<string, string>) => Promise<{keys: Key[], next: string | null}>} */
export const keys = (id, query) => call("GET", `${ofAccount(id)}/keys`, { query });
/** @type {(id: string, body: object) => Promise<{key: string}>} */
export const issueKey = (id, body) => call("POST", `${ofAccount(id)}/keys`, { body });
/** @type {(id: string, body: object) => Promise<{key: string}>} */
export const rotateKey = (id, body) => call("POST", `keys/${id}/rotate`, { body });
/** @type {(id: string) => Promise<null>} */
export const revokeKey = (id) => call("DELETE", `keys/${id}`);

/** @param {unknown} error */
export const reason = (error) => (error instanceof Problem ? error.message : "The gateway gave no answer.");
