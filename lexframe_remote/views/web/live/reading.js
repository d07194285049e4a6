/** The main grid: one method at many positions, or several methods at one. */

import { arrivalOf, COLOURS, columnsOf, legendOf, methodColumn } from "../parts/columns.js";
import { byId, dropdown, fill, make } from "../parts/dom.js";
import { drawGrid, paging, stepping, windowAround } from "../parts/grid.js";
import { range, within } from "../parts/numbers.js";
import { follow } from "./following.js";
import { remarks } from "./notices.js";
import { needCalibrated, readingCall, shownEdits } from "./questions.js";
import { choose, state, update } from "./state.js";
import { startOf, typedPrompt } from "./texts.js";

/** The prompt for which the chosen method has been drawn. Until then, the logit lens stands in. */
let drawnFor = "";

/**
 * Returns the readings on screen, with that of the chosen method first, or null while the last grid
 * stands in for the next.
 * @param {Scene} scene
 * @returns {Shown[] | null}
 */
export function drawReading(scene) {
  const shown = state.compares ? drawComparison(scene) : drawOneMethod(scene);
  if (!shown) return null;
  const [count, go] = [
    scene.tokens.ids.length,
    (/** @type {number} */ position) => choose({ position }),
  ];
  const last = windowOf(scene).stop - 1;
  const turning = state.compares ? stepping(scene.position, count, go) : paging(last, count, go);
  const hasShades =
    shown[0]?.grid.probs && !shown[0].before && !scene.look.followed.includes(state.mapped);
  const shades =
    hasShades && dropdown("Shade", COLOURS, state.colour, (colour) => update({ colour }));
  fill(byId("paging"), shades, ...turning);
  return shown;
}

/**
 * The positions in the grid: around the chosen one, or the last while the model writes.
 * @param {Scene} scene
 */
export function windowOf({ tokens, position }) {
  return windowAround(state.showsEnd ? tokens.ids.length - 1 : position, tokens.ids.length);
}

/**
 * What a view of the chosen position needs of the text. It stays the same while that grows.
 * @param {Scene} scene
 */
export function textOfCell({ tokens, position }) {
  return startOf(tokens, Math.max(tokens.typed, position + 1));
}

/** Whether the grid shows what the edits change. @param {Scene} scene */
export function showsDifference(scene) {
  return state.shows === "difference" && scene.edits.length > 0;
}

/** @param {Scene} scene */
function drawOneMethod(scene) {
  const { about, tokens, look } = scene;
  const { start, stop } = windowOf(scene);
  const [text, positions] = [startOf(tokens, tokens.ids.length), `${start}:${stop}`];
  const prompt = JSON.stringify([about.identity, typedPrompt()]);
  const first =
    drawnFor === prompt ? {} : needBoth(scene, text, { positions, method: "logit" }, "reading");
  const chosen = needBoth(scene, text, { positions }, "reading");
  const shown = chosen.value ?? first.value;
  fill(byId("grid-error"), ...remarks(chosen));
  if (!shown) return chosen.error ? clearGrid() : null;
  if (chosen.value) drawnFor = prompt;
  const { grid } = shown;
  drawGrid(byId("grid"), {
    label: `Layers by positions, by ${grid.title}`,
    rows: grid.layers,
    columns: columnsOf(shown, look, range(0, stop - start)),
    showsEnd: state.showsEnd,
    row: scene.layer,
    column: scene.position - start,
    choose: (layer, column) =>
      choose({ layer, position: within(start + column, tokens.ids.length) }),
    open: (layer, column) => follow(about, grid.ids[layer][column][0]),
  });
  byId("grid").dataset.start = `${start}`;
  const awaited = about.methods.find(({ name }) => name === state.method)?.title ?? state.method;
  const standsIn = chosen.error
    ? `It stands in for ${awaited}.`
    : `It is shown until ${awaited} is ready.`;
  const column = grid.positions.indexOf(scene.position);
  const arrives = column >= 0 && arrivalOf(grid, look, column);
  const arrival = arrives && `At ${grid.inputs[column]}: ${arrives}`;
  explain(
    scene,
    shown,
    chosen.value ? make("b", { id: "arrival" }, arrival) : make("mark", {}, standsIn),
  );
  return [shown];
}

/** Each method's column fills in when it is ready. @param {Scene} scene */
function drawComparison(scene) {
  const { about, tokens, position, look } = scene;
  const methods = about.methods.filter(({ name }) => state.compared.includes(name));
  const found = methods.map(({ name }) =>
    needBoth(scene, textOfCell(scene), { method: name, positions: position }, name),
  );
  const errors = found.flatMap(({ error, lasts }, index) =>
    error ? remarks({ error: `${methods[index].title}: ${error}`, lasts }) : [],
  );
  const warnings = [...new Set(found.flatMap((answer) => answer.warnings ?? []))];
  fill(byId("grid-error"), ...errors, ...remarks({ warnings }));
  const column = methods.findIndex(({ name }) => name === state.method);
  const columns = found.map(({ value, error }, index) => {
    if (value) return methodColumn(value, look, 0);
    /** @type {Cell} */
    const waiting = { text: error ? "-" : "…", shade: 0, tone: "top", isFaint: true };
    const under = `${tokens.shown[position]} (${position})`;
    return { head: methods[index].title, under, output: waiting, cell: () => waiting };
  });
  drawGrid(byId("grid"), {
    label: "Layers by methods",
    rows: range(0, about.depth + 1),
    columns,
    row: scene.layer,
    column,
    choose: (layer, index) =>
      choose({ layer, method: methods[within(index, methods.length)].name }),
    open: (layer, index) => follow(about, found[index].value?.grid.ids[layer][0][0] ?? -1),
    turn: (step) => choose({ position: within(position + step, tokens.ids.length) }),
  });
  delete byId("grid").dataset.start;
  const ready = [found[column], ...found.filter((_, index) => index !== column)].flatMap(
    (answer) => answer?.value ?? [],
  );
  const [first] = ready;
  if (first) explain(scene, first, make("b", { id: "arrival" }, arrivalOf(first.grid, look, 0)));
  else for (const id of ["meaning", "legend"]) fill(byId(id));
  return ready;
}

/** No numbers stay on screen that are not of what was asked. @returns {Shown[]} */
export function clearGrid() {
  for (const id of ["grid", "meaning", "legend", "paging"]) fill(byId(id));
  return [];
}

/**
 * A difference needs the unedited reading too.
 * @param {Scene} scene
 * @param {{prompt: Json, ids: number[]}} text
 * @param {Record<string, Json>} changes
 * @param {string} name
 * @returns {Answer<Shown>}
 */
function needBoth(scene, text, changes, name) {
  /** @param {Record<string, Json>} more @param {string} name @returns {Answer<Grid>} */
  const read = (more, name) =>
    needCalibrated(scene.about, readingCall(scene, text, { ...changes, ...more }), name);
  const after = read({}, name);
  const before =
    showsDifference(scene) && !after.error ? read({ edits: [] }, `${name}_before`) : null;
  if (before && !before.value) return { ...before, value: undefined };
  return { ...after, value: after.value && { grid: after.value, before: before?.value } };
}

/**
 * @param {Scene} scene
 * @param {Shown} shown
 * @param {Node} more
 */
function explain(scene, shown, more) {
  const { grid, before } = shown;
  fill(byId("meaning"), make("b", {}, `${grid.title}. `), `${grid.meaning} `, more);
  const side = state.shows === "before" ? "Before the edits. " : "After the edits. ";
  const isEdited = scene.edits.length > 0 && !before;
  const isCarried = shownEdits(scene).length > 0 && grid.runsLayers;
  fill(
    byId("legend"),
    isEdited && make("b", {}, side),
    legendOf(shown, scene.look),
    isCarried && " Edited states are read through the unedited layers.",
  );
}
