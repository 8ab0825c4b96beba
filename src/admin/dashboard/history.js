// The history of accounts. Adding it up can be slow, so an answer is kept, and no view waits long for one.

import * as api from "./api.js";
import { refresh } from "./route.js";

const MOST_KEPT = 8;
const PATIENCE_MS = 500;
const FRESH_MS = 4000;
/** An answer is kept this many times as long as it took, so that an open page adds little to the database's work. */
const REST = 50;

/** @typedef {Awaited<ReturnType<typeof api.history>>} Answer */
/** @type {Map<string, {answer?: Answer, error?: unknown, loading?: Promise<unknown>, staleAt: number}>} */
const kept = new Map();

/**
 * Gives nothing while the first answer is on its way, and refreshes the view when it has come.
 * @param {Record<string, string>} query
 */
export async function keptHistory(query) {
  const key = JSON.stringify(query);
  const entry = kept.get(key) ?? { staleAt: 0 };
  kept.delete(key);
  kept.set(key, entry);
  for (const oldest of [...kept.keys()].slice(0, -MOST_KEPT)) kept.delete(oldest);
  if (!entry.loading && entry.staleAt <= Date.now()) {
    const began = Date.now();
    const loaded = api.history(query).then((answer) => ({ answer, error: undefined }), (error) => ({ error }));
    entry.loading = loaded.then((outcome) => {
      const took = Date.now() - began;
      Object.assign(entry, outcome, { loading: undefined, staleAt: Date.now() + FRESH_MS + (outcome.error ? 0 : REST * took) });
      if (took >= PATIENCE_MS) refresh();
    });
    await Promise.race([entry.loading, new Promise((resolve) => setTimeout(resolve, PATIENCE_MS + 1))]);
  }
  if (entry.error) throw entry.error;
  return entry.answer;
}
