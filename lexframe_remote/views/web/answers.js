/**
 * Views say what they `need` while they are drawn. What is not known yet is asked, one question at
 * a time, and the page is drawn again. One that is no longer the first that is needed is cancelled.
 */

import { Refusal, send } from "./api.js";
import { button, make } from "./dom.js";

const MOST_KNOWN = 120;
/** @type {Map<string, Answer<unknown>>} the one last used is last */
const known = new Map();
/** @type {Map<string, Call>} */
const needed = new Map();
/** @type {{key: string, controller: AbortController, outlasts?: boolean} | null} */
let running = null;

/** The calls behind the numbers on screen, by their names in a script. @type {Map<string, Call>} */
export const onScreen = new Map();

/**
 * @template Value
 * @param {Call} call
 * @param {string} [name] if its numbers are shown
 * @returns {Answer<Value>}
 */
export function need(call, name) {
  const key = JSON.stringify(call);
  const answer = known.get(key);
  needed.set(key, call);
  if (answer) remember(key, answer);
  if (name && answer?.value) onScreen.set(name, call);
  return /** @type {Answer<Value>} */ (answer ?? {});
}

/** @param {() => void} draw */
export function askFor(draw) {
  needed.clear();
  onScreen.clear();
  draw();
  const next = [...needed].find(([key]) => !known.has(key));
  if (running?.key !== next?.[0] && !running?.outlasts) cancel();
  if (next && !running) ask(...next);
}

export function isAsking() {
  return running !== null;
}

export function stopAsking() {
  cancel();
  for (const key of needed.keys()) if (!known.has(key)) remember(key, { error: "Stopped." });
  redraw();
}

export function forgetFailures() {
  for (const [key, { error, lasts }] of known) if (error && !lasts) known.delete(key);
}

export function forgetAll() {
  cancel();
  known.clear();
}

export function redraw() {
  dispatchEvent(new Event("redraw"));
}

/** An answer's error, or its warnings, in words. @param {Answer<unknown>} answer */
export function remarks({ error, lasts, warnings }) {
  if (!error) return (warnings ?? []).map((text) => make("p", { className: "notice" }, text));
  const again = button("Try again", () => {
    forgetFailures();
    redraw();
  });
  return [make("p", { className: "error", role: "alert" }, error, " ", !lasts && again)];
}

/**
 * @param {string} key
 * @param {Call} call
 */
async function ask(key, call) {
  const controller = new AbortController();
  running = { key, controller, outlasts: call.outlasts };
  const answer = await answerTo(call, controller.signal);
  if (controller.signal.aborted) return;
  running = null;
  remember(key, answer);
  redraw();
}

/**
 * @param {Call} call
 * @param {AbortSignal} signal
 * @returns {Promise<Answer<unknown>>}
 */
async function answerTo({ operation, arguments: sent }, signal) {
  try {
    const response = await send(
      `${operation}?as=page`,
      operation === "model" ? undefined : sent,
      signal,
    );
    const warnings = JSON.parse(response.headers.get("LexFrame-Warnings") ?? "[]");
    return { value: await response.json(), warnings };
  } catch (error) {
    if (error instanceof Refusal)
      return { error: error.message, lasts: [400, 413].includes(error.status) };
    return { error: "The answer was cut off." };
  }
}

/**
 * @param {string} key
 * @param {Answer<unknown>} answer
 */
function remember(key, answer) {
  known.delete(key);
  known.set(key, answer);
  for (const oldest of [...known.keys()].slice(0, -MOST_KNOWN)) known.delete(oldest);
}

function cancel() {
  running?.controller.abort();
  running = null;
}
