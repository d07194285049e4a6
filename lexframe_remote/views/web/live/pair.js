/** Two prompts as a map of patching, or as a circuit. Both are of the unedited model. */

import { byId, fill, make, switcher } from "../parts/dom.js";
import { PATCHING_MEASURES, patchingColumns, patchingLegend } from "../parts/effects.js";
import { drawGraph, GRAPH_KEY, pictureOf, sizesOf } from "../parts/graph.js";
import { drawGrid, paging, windowAround } from "../parts/grid.js";
import { range, signed, within } from "../parts/numbers.js";
import { need } from "./answers.js";
import { addEdit, replaceEdit } from "./edits.js";
import { remarks, tell, waiting } from "./notices.js";
import { callOf, editsFor } from "./questions.js";
import { pairView, patch } from "./second.js";
import { choose, state, update } from "./state.js";
import { secondPrompt, startOf, typedPrompt } from "./texts.js";

/** @type {[string, string][]} */
const PARTS = [
  ["state", "State"],
  ["attention", "Attention"],
  ["mlp", "MLP"],
];

/**
 * Returns the call whose answer is on screen, once there is one.
 * @param {Scene} scene
 * @returns {{call: Call, top?: number} | undefined}
 */
export function drawPair(scene) {
  const { value: measured, error, lasts } = needMeasured(scene);
  const common = { source: secondPrompt(), ...measured };
  const isMap = pairView() === "map";
  const call = isMap
    ? callOf("patch", { prompt: typedPrompt(), part: state.part, ...common })
    : callOf("circuit", { prompts: [typedPrompt()], ...common });
  /** @type {Answer<PatchingMap & Circuit>} */
  const answer = measured ? need(call, isMap ? "patching" : "circuit") : { error, lasts };
  const parts = isMap && switcher("Part", PARTS, state.part, (part) => update({ part }));
  fill(byId("grid-error"), ...(answer.value ? remarks(answer) : waiting(answer)));
  if (!answer.value || !measured) {
    for (const id of ["grid", "meaning", "legend"]) fill(byId(id));
    return void fill(byId("paging"), parts);
  }
  const top = isMap ? drawMap(scene, answer.value, parts) : drawCircuit(scene, answer.value);
  const how = isMap
    ? "Enter or a double click makes that patch."
    : "A click on a node or an edge ablates it, to its value on the second prompt.";
  fill(byId("meaning"), `Of the unedited model. ${how} `, outcomeOf(scene, measured));
  return { call, top };
}

/**
 * The first two followed tokens, or else each prompt's top one.
 * @param {Scene} scene
 * @returns {Answer<Record<string, Json>>}
 */
function needMeasured({ look }) {
  /** @type {Answer<Grid>[]} */
  const outputs = (look.followed.length ? [] : [typedPrompt(), secondPrompt()]).map((prompt) =>
    need(callOf("read", { prompt, method: "logit", layers: -1 })),
  );
  const missing = outputs.find(({ value }) => !value);
  if (missing) return { error: missing.error, lasts: missing.lasts };
  const tops = outputs.map(({ value }) => value?.output.ids[0][0] ?? -1);
  const [token, against] = new Set([...look.followed, ...tops]);
  if (against === undefined) return { value: { target: token, metric: "log_probability" } };
  return { value: { target: { kind: "Contrast", token, against }, metric: "logit_difference" } };
}

/**
 * @param {Scene} scene
 * @param {PatchingMap} map
 * @param {Node | false} parts
 */
function drawMap(scene, map, parts) {
  const count = map.positions.length;
  const position = within(scene.position, count);
  const { start, stop } = windowAround(position, count);
  /** @param {number} layer @param {number} column */
  function open(layer, column) {
    const from = map.sourcePositions[start + column];
    if (from === null || map.effects[layer][start + column] === null)
      tell("Nothing can be patched there.");
    else patch(scene, layer, from, start + column, map.part);
  }
  drawGrid(byId("grid"), {
    label: "Effects of patching, layers by positions",
    rows: map.layers,
    columns: patchingColumns(map, state.patchMeasure, range(start, stop)),
    row: scene.layer,
    column: position - start,
    choose: (layer, column) => choose({ layer, position: within(start + column, count) }),
    open,
  });
  const measures = switcher("Measure", PATCHING_MEASURES, state.patchMeasure, (patchMeasure) =>
    update({ patchMeasure }),
  );
  fill(byId("legend"), patchingLegend(map, state.patchMeasure));
  fill(
    byId("paging"),
    parts,
    measures,
    ...paging(position, count, (position) => choose({ position })),
  );
  return undefined;
}

/**
 * @param {Scene} scene
 * @param {Circuit} circuit
 */
function drawCircuit(scene, circuit) {
  const picture = pictureOf(circuit, state.topEdges);
  const ablated = scene.standings.flatMap(({ edit, placed }) => (placed && !edit.at ? edit : []));
  const names = ablated.map(({ change }) => `${change.layer}`);
  /** @param {string} layer */
  function pick(layer) {
    if (names.includes(layer)) return replaceEdit(ablated[names.indexOf(layer)], null);
    const source = { source: secondPrompt(), sourceText: state.second };
    addEdit(scene, { kind: "Ablate", layer, to: "source", ...source }, null);
  }
  drawGraph(byId("grid"), circuit, picture, names, pick);
  const size = `The top ${picture?.top} of ${circuit.edges.toLocaleString("en")} edges, less dead ends`;
  fill(byId("legend"), picture && `${size}. ${GRAPH_KEY} `, circuit.caption);
  const resize = (/** @type {string} */ top) => update({ topEdges: Number(top) });
  fill(byId("paging"), switcher("Size", sizesOf(circuit), `${picture?.top}`, resize));
  return picture?.top;
}

/**
 * What is measured, and what it is under the edits that are on, by a run of the model.
 * @param {Scene} scene
 * @param {Record<string, Json>} measured
 */
function outcomeOf({ tokens, edits }, measured) {
  const { prompt, ids } = startOf(tokens, tokens.typed);
  const edited = editsFor(edits, ids);
  /** @type {Answer<Sweep>} */
  const { value, error } = need(
    callOf("sweep", { prompt, variants: { edited }, ...measured }),
    "outcome",
  );
  if (!value) return error && make("span", { className: "error" }, error);
  const what = measured.metric === "log_probability" ? "log-probability" : "logit difference";
  const after = edited.length > 0 && `, and ${signed(value.values[0])} with the edits`;
  return make(
    "b",
    { id: "outcome" },
    `The ${what} of ${value.title} is ${signed(value.base)}`,
    after,
    ".",
  );
}
