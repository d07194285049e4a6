/** The calls that several views share, made from the state. */

import { need } from "./answers.js";
import { state } from "./state.js";

/**
 * What is empty or off is left out, so that a copied script is short.
 * @param {string} operation
 * @param {Record<string, Json | undefined>} given
 * @returns {Call}
 */
export function callOf(operation, given) {
  const filled = Object.entries(given).flatMap(([name, value]) => {
    const isEmpty = Array.isArray(value) && !value.length;
    return value === undefined || value === false || isEmpty ? [] : [[name, value]];
  });
  return { operation, arguments: Object.fromEntries(filled) };
}

/**
 * The edits as the server takes them, for a text of these ids.
 * @param {Placed[]} placed
 * @param {number[]} ids
 */
export function editsFor(placed, ids) {
  return placed.flatMap((edit) => edit.sentFor(ids));
}

/** The edits of the model that is shown. @param {Scene} scene */
export function shownEdits(scene) {
  return state.shows === "before" ? [] : scene.edits;
}

/**
 * By the chosen method, and under the edits that are shown, unless `changes` say otherwise.
 * @param {Scene} scene
 * @param {{prompt: Json, ids: number[]}} text
 * @param {Record<string, Json>} changes with the positions
 */
export function readingCall(scene, { prompt, ids }, changes) {
  return callOf("read", {
    prompt,
    method: state.method,
    positions: changes.positions,
    top_k: state.topK === 5 ? undefined : state.topK,
    words_only: state.wordsOnly,
    track: scene.look.followed,
    edits: editsFor(shownEdits(scene), ids),
    ...changes,
  });
}

/**
 * A call that may need the calibration. A first one gives way to quick questions, and then
 * resumes. On NDIF it does not, since its job would run on in vain.
 * @template Value
 * @param {About} about
 * @param {Call} call
 * @param {string} [name]
 * @returns {Answer<Value>}
 */
export function needCalibrated(about, call, name, method = call.arguments.method) {
  if (about.methods.find(({ name }) => name === method)?.fitted !== "calibration")
    return need(call, name);
  const { value, error, lasts } = need({ ...callOf("calibration", {}), outlasts: about.remote });
  return value ? need(call, name) : { error, lasts };
}
