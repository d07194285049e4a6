/** The chosen cell, in four views. */

import { mappedIn } from "../parts/columns.js";
import { byLayer, cellTitle, curveIds, topTokens } from "../parts/details.js";
import { button, byId, checkbox, fill, make, notice, quiet, segments } from "../parts/dom.js";
import { probability } from "../parts/numbers.js";
import { need } from "./answers.js";
import { drawAttention } from "./attention.js";
import { drawAttribution } from "./attribution.js";
import { follow } from "./following.js";
import { drawLedger } from "./ledger.js";
import { waiting } from "./notices.js";
import { callOf, editsFor, needCalibrated, readingCall, shownEdits } from "./questions.js";
import { textOfCell } from "./reading.js";
import { state, USUAL, update } from "./state.js";
import { UNDER_AN_EDGE } from "./steering.js";
import { startOf } from "./texts.js";

/** @type {[string, string][]} */
const TABS = [
  ["tokens", "Tokens"],
  ["ledger", "Where from"],
  ["attribution", "What caused it"],
  ["attention", "Attention"],
];
const MORE_TOKENS = 20;

/**
 * Returns the values with which the prompt is shaded, and the reading that the cell is of.
 * @param {Scene} scene
 * @param {Grid | undefined} onScreen
 * @returns {{shades: Maybe[], grid?: Grid}}
 */
export function drawInspector(scene, onScreen) {
  const { layer, position, tokens } = scene;
  const panel = byId("panel");
  const side = state.shows === "before" ? "before the edits" : "after the edits";
  fill(
    byId("cell"),
    ...cellTitle(layer, position, tokens.shown[position]),
    scene.edits.length > 0 && make("small", {}, side),
  );
  fill(byId("tabs"), ...segments(TABS, [state.tab], (tab) => update({ tab })));
  const holdsCell = onScreen?.positions.includes(position);
  const answer = holdsCell ? { value: onScreen } : needCell(scene, {}, "cell");
  const grid = answer.value;
  if (!grid) {
    fill(panel, ...waiting(answer));
    return { shades: [] };
  }
  const place = { grid, row: layer, column: grid.positions.indexOf(position) };
  return { shades: drawTab(panel, scene, place), grid };
}

/**
 * @param {HTMLElement} panel
 * @param {Scene} scene
 * @param {import("../parts/details.js").Place} place
 * @returns {Maybe[]}
 */
function drawTab(panel, scene, place) {
  const { grid, row, column } = place;
  const top = grid.ids[row][column][0];
  if (state.tab === "tokens" || top < 0) drawTokens(panel, scene, place);
  else if (shownEdits(scene).some(({ isOfEdge }) => isOfEdge))
    fill(panel, notice(`Not shown: ${UNDER_AN_EDGE} Switch that edit off, or choose Before.`));
  else if (state.tab === "attention") return drawAttention(panel, scene);
  else {
    const answer = needTarget(scene, place);
    if (answer.value === undefined) fill(panel, ...waiting(answer));
    else if (state.tab === "ledger")
      return drawLedger(panel, scene, answer.value, () => fateOf(scene, answer.value, place));
    else drawAttribution(panel, scene, answer.value, () => fateOf(scene, answer.value, place));
  }
  return [];
}

/**
 * @param {HTMLElement} panel
 * @param {Scene} scene
 * @param {import("../parts/details.js").Place} place
 */
function drawTokens(panel, scene, place) {
  const { about, look } = scene;
  const { grid, row, column } = place;
  // On a server, exact curves would be a job for each click.
  const isExact = grid.probs && grid.ids[row][column][0] >= 0 && !about.remote;
  const track = curveIds(place, look);
  const exact = isExact
    ? needCell(scene, { method: grid.method, track }, "curves").value
    : undefined;
  const isShort = state.topK === USUAL.topK;
  const more = button(isShort ? "More" : "Fewer", () =>
    update({ topK: isShort ? MORE_TOKENS : USUAL.topK }),
  );
  more.dataset.key = "top tokens";
  const words = checkbox("Words only", state.wordsOnly, (wordsOnly) => update({ wordsOnly }));
  fill(
    panel,
    ...topTokens(place, look, (id) => follow(about, id)),
    make("div", { className: "row end" }, words, more),
    ...byLayer(place, look, exact),
  );
}

/**
 * A reading of the chosen position alone.
 * @param {Scene} scene
 * @param {Record<string, Json>} changes
 * @param {string} [name]
 * @returns {Answer<Grid>}
 */
function needCell(scene, changes, name) {
  const call = readingCall(scene, textOfCell(scene), { positions: scene.position, ...changes });
  return needCalibrated(scene.about, call, name);
}

/**
 * The token to explain: the followed one, or else the cell's top one before any edit.
 * @param {Scene} scene
 * @param {import("../parts/details.js").Place} place
 * @returns {Answer<number>}
 */
function needTarget(scene, { grid, row, column }) {
  const followed = mappedIn(grid, scene.look);
  if (followed || !shownEdits(scene).length)
    return { value: followed?.id ?? grid.ids[row][column][0] };
  const unedited = needCell(scene, { method: grid.method, edits: [] });
  return { ...unedited, value: unedited.value?.ids[row][0][0] };
}

/**
 * What the edits do to the explained token in the model's own output.
 * @param {Scene} scene
 * @param {number | undefined} target
 * @param {import("../parts/details.js").Place} place
 */
function fateOf(scene, target, { grid, row, column }) {
  const { prompt, ids } = startOf(scene.tokens, scene.position + 1);
  const edited = editsFor(shownEdits(scene), ids);
  if (!edited.length) return null;
  /** @type {Sweep | undefined} */
  const sweep = need(callOf("sweep", { prompt, variants: { edited }, target }), "fate").value;
  if (!sweep) return null;
  const [before, after] = [Math.exp(sweep.base), sweep.probability[0]].map(probability);
  const top = grid.ids[row][column][0];
  const other =
    top !== target && button(`Explain ${grid.names[top]}`, () => follow(scene.about, top));
  const fate = `The model gives ${sweep.title} ${before} without the edits, and ${after} with them. `;
  return Object.assign(quiet(fate, other), { id: "fate" });
}
