/** The calls that several views share, made from the state. */

import { need } from "./answers.js";
import { windowAround } from "./grid.js";
import { state } from "./state.js";

/** What was typed, without what the model has written since. @returns {Json} */
export function typedPrompt() {
  return state.isChat ? state.turns : state.prompt;
}

/** @returns {Json} */
export function wholePrompt() {
  if (!state.written.length) return typedPrompt();
  return { kind: "Continued", prompt: typedPrompt(), ids: state.written };
}

/**
 * @param {Json} prompt
 * @returns {Answer<Tokens>}
 */
export function needTokens(prompt) {
  return need({ operation: "tokenize", arguments: { prompt } });
}

/**
 * Lists that are empty are left out, so that a copied script is short.
 * @param {string} operation
 * @param {Record<string, Json>} given
 * @returns {Call}
 */
export function callOf(operation, given) {
  const filled = Object.entries(given).filter(([, value]) => !Array.isArray(value) || value.length);
  return { operation, arguments: Object.fromEntries(filled) };
}

/** The edits of the model that is shown. @param {Scene} scene */
export function shownEdits(scene) {
  return state.shows === "before" ? [] : scene.edits;
}

/**
 * @param {number} position
 * @param {Tokens} tokens
 */
export function positionsAround(position, tokens) {
  const { start, stop } = windowAround(position, tokens.ids.length);
  return `${start}:${stop}`;
}

/**
 * By default of the window around the chosen position, by the chosen method.
 * @param {Scene} scene
 * @param {Record<string, Json>} changes
 */
export function readingCall(scene, changes = {}) {
  return callOf("read", {
    prompt: scene.prompt,
    method: state.method,
    positions: positionsAround(scene.position, scene.tokens),
    track: state.followed < 0 ? [] : [state.followed],
    edits: shownEdits(scene),
    ...changes,
  });
}

/**
 * A first calibration gives way to quick questions, and then resumes. On NDIF it does not, since
 * its job would run on in vain.
 * @param {Scene} scene
 * @param {Json} method
 * @returns {Answer<unknown>}
 */
export function needFitted(scene, method) {
  const fitted = scene.about.methods.find(({ name }) => name === method)?.fitted;
  if (fitted !== "calibration") return { value: true };
  return need({ ...callOf("calibration", {}), outlasts: scene.about.remote });
}

/**
 * @param {Scene} scene
 * @param {Record<string, Json>} changes
 * @param {string} [name]
 * @returns {Answer<Grid>}
 */
export function needReading(scene, changes, name) {
  const call = readingCall(scene, changes);
  const { value, error, lasts } = needFitted(scene, call.arguments.method);
  return value ? need(call, name) : { error, lasts };
}
