/**
 * Views say what they `need` while they are drawn. What is not known yet is asked, and the page is
 * drawn again. The model gets one question at a time, and so does the tokenizer. One that is no
 * longer the first that is needed is cancelled.
 */

import { Refusal, send } from "./api.js";

const MOST_KNOWN = 160;
const OF_THE_TOKENIZER = ["tokenize", "search"];
/** @type {Map<string, Answer<unknown>>} the one last used is last */
const known = new Map();
/** @type {Map<string, Call>} */
const needed = new Map();
/** @typedef {{key: string, call: Call, name: string, controller: AbortController}} Question */
/** @type {Map<string, Question>} by who answers */
const running = new Map();
let isModelTaken = false;
/** The drawing that follows a Stop asks the model nothing. */
let isStopping = false;
/** Of the frame that gave the answers that are known. @type {string | null} */
let version = null;

/**
 * What the numbers on screen came from, by their names in a script.
 * @type {Map<string, {call: Call, value: unknown}>}
 */
export const onScreen = new Map();

/**
 * @template Value
 * @param {Call} call
 * @param {string} [name] if its numbers are shown
 * @returns {Answer<Value>}
 */
export function need(call, name) {
  const key = JSON.stringify(call);
  const isRefused = isStopping && answererOf(call) === "model";
  const answer = known.get(key) ?? (isRefused ? { error: "Stopped." } : undefined);
  if (!isModelTaken || answererOf(call) !== "model") needed.set(key, call);
  if (answer) remember(key, answer);
  if (name && answer?.value) onScreen.set(name, { call, value: answer.value });
  return /** @type {Answer<Value>} */ (answer ?? {});
}

/** For the rest of this drawing, views get only what the model has answered already. */
export function takeModel() {
  isModelTaken = true;
}

/** @param {() => void} draw */
export function askFor(draw) {
  needed.clear();
  onScreen.clear();
  isModelTaken = false;
  draw();
  isStopping = false;
  for (const answerer of ["tokenizer", "model"]) {
    const [key, call] =
      [...needed].find(([key, call]) => !known.has(key) && answererOf(call) === answerer) ?? [];
    const now = running.get(answerer);
    if (now?.key !== key && (!now?.call.outlasts || call?.isUrgent)) cancel(answerer);
    if (key && call && !running.has(answerer)) ask(answerer, key, call);
  }
}

/** @param {string} [answerer] */
export function isAsking(answerer) {
  return answerer ? running.has(answerer) : running.size > 0;
}

export function stopAsking() {
  cancel("model");
  isStopping = true;
  redraw();
}

export function forgetFailures() {
  for (const [key, { error, lasts }] of known) if (error && !lasts) known.delete(key);
}

/** @param {Call} call */
export function forget(call) {
  known.delete(JSON.stringify(call));
}

export function forgetAll() {
  for (const answerer of [...running.keys()]) cancel(answerer);
  known.clear();
}

export function redraw() {
  dispatchEvent(new Event("redraw"));
}

/** @param {Call} call */
function answererOf({ operation }) {
  return OF_THE_TOKENIZER.includes(operation) ? "tokenizer" : "model";
}

/**
 * @param {string} answerer
 * @param {string} key
 * @param {Call} call
 */
async function ask(answerer, key, call) {
  const [controller, name] = [new AbortController(), `${Math.random()}`];
  running.set(answerer, { key, call, name, controller });
  const { answer, of } = await answerTo(call, { name, signal: controller.signal });
  if (controller.signal.aborted) return;
  running.delete(answerer);
  if (of && version && of !== version) known.clear(); // a notebook has changed the model
  version = of ?? version;
  if (answer) remember(key, answer);
  redraw();
}

/**
 * There is no answer to a question that gave way to a notebook's cell, so that is asked again.
 * @param {Call} call
 * @param {{name: string, signal: AbortSignal}} question
 * @returns {Promise<{answer?: Answer<unknown>, of?: string | null}>}
 */
async function answerTo({ operation, arguments: sent, file }, question) {
  try {
    const body = operation === "model" ? undefined : sent;
    const response = await send(`${operation}?as=${file ?? "page"}`, body, question);
    const warnings = JSON.parse(response.headers.get("LexFrame-Warnings") ?? "[]");
    const value = await (file ? response.blob() : response.json());
    return { answer: { value, warnings }, of: response.headers.get("LexFrame-Version") };
  } catch (error) {
    if (!(error instanceof Refusal)) return { answer: { error: "The answer was cut off." } };
    if (error.status === 409) return {};
    return { answer: { error: error.message, lasts: [400, 413].includes(error.status) } };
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

/** The server is told too, since a proxy may hold its connection open. @param {string} answerer */
function cancel(answerer) {
  const question = running.get(answerer);
  running.delete(answerer);
  question?.controller.abort();
  if (question && answerer === "model")
    send("withdraw", { question: question.name }).catch(() => {});
}

addEventListener("pagehide", () => cancel("model"));
addEventListener("pageshow", ({ persisted }) => persisted && redraw());
