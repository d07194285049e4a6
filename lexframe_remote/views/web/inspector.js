/** The chosen cell, in four views. */

import { drawAttention } from "./attention.js";
import { drawAttribution } from "./attribution.js";
import { curveIds, details } from "./details.js";
import { byId, fill, make, quiet, segments } from "./dom.js";
import { drawLedger } from "./ledger.js";
import { follow } from "./methods.js";
import { needReading } from "./questions.js";
import { state, update } from "./state.js";
import { isWriting } from "./writing.js";

/** @type {[string, string][]} */
const TABS = [
  ["tokens", "Tokens"],
  ["ledger", "Where from"],
  ["attribution", "What caused it"],
  ["attention", "Attention"],
];

/**
 * Returns the values with which the prompt is shaded.
 * @param {Scene} scene
 * @param {Grid} grid
 * @returns {Maybe[]}
 */
export function drawInspector(scene, grid) {
  const { layer, position, tokens } = scene;
  const [panel, column] = [byId("panel"), position - grid.positions[0]];
  const side = state.shows === "before" ? "before the edits" : "after the edits";
  fill(
    byId("cell"),
    `Layer ${layer}, position ${position} `,
    make("code", {}, tokens.shown[position]),
    scene.edits.length > 0 && make("small", {}, side),
  );
  fill(byId("tabs"), ...segments(TABS, [state.tab], (tab) => update({ tab })));
  const [followed] = grid.tracked;
  const target = followed?.id ?? grid.ids[layer][column][0];
  if (state.tab === "tokens" || target < 0) {
    // On a server, exact curves would be a job for each click.
    const isExact = grid.probs && target >= 0 && !scene.about.remote && !isWriting();
    const track = curveIds(grid, layer, column, followed);
    const exact = isExact
      ? needReading(scene, { method: grid.method, positions: position, track }, "curves")
      : {};
    fill(panel, ...details(grid, layer, column, followed, follow, exact.value));
  } else if (isWriting()) fill(panel, quiet("This view waits until the model has written."));
  else if (state.tab === "ledger") return drawLedger(panel, scene, target);
  else if (state.tab === "attention") return drawAttention(panel, scene);
  else drawAttribution(panel, scene, target);
  return [];
}
