/** The main grid: one method at many positions, or several methods at one. */

import { remarks } from "./answers.js";
import { columnOf, differenceOf, legendOf } from "./columns.js";
import { byId, fill, make } from "./dom.js";
import { drawGrid, paging, within } from "./grid.js";
import { drawFollowed, follow } from "./methods.js";
import { needReading, typedPrompt } from "./questions.js";
import { adjust, state } from "./state.js";

/** The prompt for which the chosen method has been drawn. Until then, the logit lens stands in. */
let drawnFor = "";

/** @typedef {Answer<Grid> & {before?: Grid}} Readings */

/**
 * Returns the reading that the chosen cell is of, once there is one.
 * @param {Scene} scene
 */
export function drawReading(scene) {
  const grid = state.compares ? drawComparison(scene) : drawOneMethod(scene);
  byId("grid").ariaBusy = String(!grid);
  const go = (/** @type {number} */ position) => adjust({ position });
  fill(
    byId("paging"),
    ...(state.compares ? [] : paging(scene.position, scene.tokens.ids.length, go)),
  );
  if (grid) drawFollowed(grid.tracked[0]);
  return grid;
}

/** @param {Scene} scene */
function drawOneMethod(scene) {
  const prompt = JSON.stringify(typedPrompt());
  const first = drawnFor === prompt ? {} : needBoth(scene, { method: "logit" }, "reading");
  const chosen = needBoth(scene, {}, "reading");
  const { value: grid, before } = chosen.value ? chosen : first;
  fill(byId("grid-error"), ...remarks(chosen));
  if (!grid) return undefined;
  if (chosen.value) drawnFor = prompt;
  drawGrid(byId("grid"), {
    label: `Layers by positions, by ${grid.title}`,
    layers: grid.layers,
    columns: grid.positions.map((_, column) => shownColumn(grid, before, column)),
    row: scene.layer,
    column: scene.position - grid.positions[0],
    choose: (layer, column) =>
      adjust({ layer, position: within(grid.positions[0] + column, scene.tokens.ids.length) }),
    open: (layer, column) => follow(grid.ids[layer][column][0]),
  });
  byId("grid").dataset.start = `${grid.positions[0]}`;
  const awaited = scene.about.methods.find(({ name }) => name === state.method)?.title;
  explain(scene, grid, before, chosen.value ? "" : `It is shown until ${awaited} is ready.`);
  return grid;
}

/** Each method's column fills in when it is ready. @param {Scene} scene */
function drawComparison(scene) {
  const methods = scene.about.methods.filter(({ name }) => state.compared.includes(name));
  const found = methods.map(({ name }) =>
    needBoth(scene, { method: name, positions: scene.position }, name),
  );
  fill(byId("grid-error"), ...found.flatMap(remarks).slice(0, 1));
  const column = methods.findIndex(({ name }) => name === state.method);
  const columns = found.map(({ value, before, error }, index) => {
    /** @type {Cell} */
    const waiting = { text: error ? "-" : "…", shade: 0, tone: "top", isFaint: true };
    const own = value
      ? withValues(shownColumn(value, before, 0), value, before)
      : { output: waiting, cell: () => waiting };
    return {
      ...own,
      head: methods[index].title,
      under: `${scene.tokens.shown[scene.position]} (${scene.position})`,
    };
  });
  drawGrid(byId("grid"), {
    label: "Layers by methods",
    layers: [...Array(scene.about.depth + 1).keys()],
    columns,
    row: scene.layer,
    column,
    choose: (layer, index) =>
      adjust({ layer, method: methods[within(index, methods.length)].name }),
    open: (layer, index) => follow(found[index].value?.ids[layer][0][0] ?? -1),
  });
  delete byId("grid").dataset.start;
  const { value: grid, before } = found[column] ?? {};
  if (grid) explain(scene, grid, before, "");
  return grid;
}

/**
 * A difference needs the unedited reading too.
 * @param {Scene} scene
 * @param {Record<string, Json>} changes
 * @param {string} name
 * @returns {Readings}
 */
function needBoth(scene, changes, name) {
  const after = needReading(scene, changes, name);
  if (state.shows !== "difference" || !scene.edits.length || after.error) return after;
  const before = needReading(scene, { ...changes, edits: [] }, `${name}_before`);
  return before.value ? { ...after, before: before.value } : before;
}

/**
 * @param {Grid} grid
 * @param {Grid | undefined} before
 * @param {number} column
 */
function shownColumn(grid, before, column) {
  if (before) return differenceOf(before, grid, column, state.measure);
  return columnOf(grid, column, grid.tracked[0], state.measure);
}

/**
 * A comparison's columns are wide enough for each top token's probability.
 * @param {Column} column
 * @param {Grid} grid
 * @param {Grid | undefined} before
 * @returns {Column}
 */
function withValues(column, grid, before) {
  if (before || grid.tracked.length) return column;
  return {
    ...column,
    cell: (row) => ({ ...column.cell(row), value: grid.probs?.[row][0][0]?.toFixed(2) }),
  };
}

/**
 * @param {Scene} scene
 * @param {Grid} grid
 * @param {Grid | undefined} before
 * @param {string} more
 */
function explain(scene, grid, before, more) {
  fill(
    byId("meaning"),
    make("b", {}, `${grid.title}. `),
    grid.meaning,
    more && make("mark", {}, more),
  );
  const side = state.shows === "before" ? "Before the edits. " : "After the edits. ";
  const legend = legendOf(grid, grid.tracked[0], state.measure, Boolean(before));
  fill(byId("legend"), scene.edits.length > 0 && !before && make("b", {}, side), legend);
}
