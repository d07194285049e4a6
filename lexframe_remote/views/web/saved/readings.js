/** Readings with no server: the live page's grid, over what is in the file. */

import { arrivalOf, COLOURS, columnsOf, legendOf, methodColumn } from "../parts/columns.js";
import { byLayer, cellTitle, followedChips, topTokens, withFollowed } from "../parts/details.js";
import { byId, checkbox, dropdown, fill, make, switcher } from "../parts/dom.js";
import { drawGrid, paging, stepping, windowAround } from "../parts/grid.js";
import { range, within } from "../parts/numbers.js";
import { answerNotebook, changing, drawHeading, offerPrompts, savedData } from "./shell.js";

/** @type {{prompts: {text: string, grids: Grid[], before: Grid[]}[], view: Partial<State>}} */
const { prompts, view: exported } = savedData();
const view = {
  ...{ prompt: 0, method: 0, compares: false, row: 0, column: 0 },
  .../** @type {Look} */ ({ followed: [], mapped: -1, measure: "rank", colour: "probability" }),
};
const update = changing(view, draw);

/** An export of the live page opens as that stood. @param {number} prompt */
function turnTo(prompt) {
  const { grids } = prompts[prompt];
  const [{ layers, positions, tracked }] = grids;
  const followed = tracked.map(({ id }) => id);
  /** @param {number} found @param {number} usual */
  const or = (found, usual) => (found < 0 ? usual : found);
  update({
    prompt,
    method: or(
      grids.findIndex(({ method }) => method === exported.method),
      grids.length - 1,
    ),
    compares: exported.compares ?? (positions.length === 1 && grids.length > 1),
    row: or(layers.indexOf(exported.layer ?? -1), layers.length >> 1),
    column: or(positions.indexOf(exported.position ?? -1), positions.length - 1),
    followed,
    mapped: exported.mapped ?? followed[0] ?? -1,
    measure: exported.measure ?? (followed.length ? "rank" : "probability"),
    colour: exported.colour ?? view.colour,
  });
}

/**
 * A token that was not tracked has ranks only where it is on top, so its probability shows.
 * @param {number} id
 */
function follow(id) {
  if (id >= 0) update({ ...withFollowed(view, id), measure: "probability" });
}

function draw() {
  const { text, grids, before } = prompts[view.prompt];
  const all = grids.map((grid, index) => ({ grid, before: before[index] }));
  const { grid } = all[view.method];
  const { row, column } = view;
  if (view.compares) drawMethods(all);
  else drawPositions(all[view.method]);
  drawHeading({ text, about: grid.about });
  drawChoices(grids, grid);
  fill(byId("legend"), legendOf(all[view.method], view));
  const arrival = make("b", {}, arrivalOf(grid, view, column));
  fill(byId("meaning"), `${grid.meaning} ${grid.note} `, arrival);
  fill(byId("cell"), ...cellTitle(grid.layers[row], grid.positions[column], grid.inputs[column]));
  const cell = { grid, row, column };
  fill(byId("panel"), ...topTokens(cell, view, follow), ...byLayer(cell, view));
}

/** @param {Shown} shown */
function drawPositions(shown) {
  const { layers, positions, ids } = shown.grid;
  const { start, stop } = windowAround(view.column, positions.length);
  drawGrid(byId("grid"), {
    label: "Layers by positions",
    rows: layers,
    columns: columnsOf(shown, view, range(start, stop)),
    row: view.row,
    column: view.column - start,
    choose: (row, column) => update({ row, column: within(start + column, positions.length) }),
    open: (row, column) => follow(ids[row][start + column][0]),
  });
  fill(byId("paging"), ...paging(view.column, positions.length, (column) => update({ column })));
}

/** @param {Shown[]} all */
function drawMethods(all) {
  const { layers, positions } = all[0].grid;
  const go = (/** @type {number} */ to) => update({ column: within(to, positions.length) });
  drawGrid(byId("grid"), {
    label: "Layers by methods",
    rows: layers,
    columns: all.map((shown) => methodColumn(shown, view, view.column)),
    row: view.row,
    column: view.method,
    choose: (row, method) => update({ row, method: within(method, all.length) }),
    open: (row, method) => follow(all[method].grid.ids[row][view.column][0]),
    turn: (step) => go(view.column + step),
  });
  fill(byId("paging"), ...stepping(view.column, positions.length, go));
}

/**
 * @param {Grid[]} grids
 * @param {Grid} grid
 */
function drawChoices(grids, grid) {
  /** @type {[string, string][]} */
  const titles = grids.map(({ title }, index) => [`${index}`, title]);
  const others = grid.tracked.filter(({ id }) => !view.followed.includes(id));
  /** @type {[string, string][]} */
  const tracked = others.map(({ id, name }) => [`${id}`, name]);
  fill(
    byId("choices"),
    switcher("Method", titles, `${view.method}`, (index) => update({ method: Number(index) })),
    grids.length > 1 && checkbox("Compare", view.compares, (compares) => update({ compares })),
    grid.probs && dropdown("Shade", COLOURS, view.colour, (colour) => update({ colour })),
    tracked.length > 0 &&
      switcher("Tracked tokens", tracked, "", (id) => update(withFollowed(view, Number(id)))),
    ...followedChips(grid, view, update),
  );
}

offerPrompts(prompts, turnTo);
addEventListener("keydown", ({ key }) => key === "Escape" && update({ followed: [], mapped: -1 }));
turnTo(0);
answerNotebook();
