/** The page that `--html` writes: the same grid, over readings that are in the file. */

import { columnOf, legendOf, trackedOrListed } from "./columns.js";
import { details } from "./details.js";
import { byId, field, fill, make, segments } from "./dom.js";
import { drawGrid, paging, windowAround, within } from "./grid.js";

/** @type {{text: string, grids: Grid[]}[]} */
const prompts = JSON.parse(byId("data").textContent ?? "");
const view = { prompt: 0, method: 0, row: 0, column: 0, tracked: -1, followed: -1 };

/** @param {Partial<typeof view>} changes */
function update(changes) {
  Object.assign(view, changes);
  draw();
}

/** @param {number} prompt */
function turnTo(prompt) {
  const { grids } = prompts[prompt];
  const [{ layers, positions, tracked }] = grids;
  const cell = { row: layers.length >> 1, column: positions.length - 1 };
  update({
    prompt,
    method: grids.length - 1,
    ...cell,
    tracked: tracked.length ? 0 : -1,
    followed: -1,
  });
}

/** @param {number} id */
function follow(id) {
  update({ tracked: -1, followed: id === view.followed ? -1 : id });
}

function draw() {
  const { text, grids } = prompts[view.prompt];
  const grid = grids[view.method];
  const isListed = view.followed in grid.names && view.followed >= 0;
  const followed = isListed ? trackedOrListed(grid, view.followed) : grid.tracked[view.tracked];
  const measure = isListed ? "probability" : "rank";
  const count = grid.positions.length;
  const { start, stop } = windowAround(view.column, count);
  drawGrid(byId("grid"), {
    label: "Layers by positions",
    layers: grid.layers,
    columns: grid.positions
      .slice(start, stop)
      .map((_, j) => columnOf(grid, start + j, followed, measure)),
    row: view.row,
    column: view.column - start,
    choose: (row, column) => update({ row, column: within(start + column, count) }),
    open: (row, column) => follow(grid.ids[row][start + column][0]),
  });
  drawChoices(grids, grid);
  const gaps = isListed ? " A dash: it is not among the top tokens." : "";
  fill(byId("legend"), legendOf(grid, followed, measure), gaps);
  fill(byId("paging"), ...paging(view.column, count, (column) => update({ column })));
  fill(byId("text"), text);
  fill(byId("about"), grid.about);
  fill(byId("meaning"), `${grid.meaning} ${grid.note}`);
  const position = `position ${grid.positions[view.column]}`;
  fill(
    byId("cell"),
    `Layer ${grid.layers[view.row]}, ${position} `,
    make("code", {}, grid.inputs[view.column]),
  );
  fill(byId("panel"), ...details(grid, view.row, view.column, followed, follow));
}

/**
 * @param {Grid[]} grids
 * @param {Grid} grid
 */
function drawChoices(grids, grid) {
  /** @param {string[]} texts @param {number} pressed @param {(index: number) => void} choose */
  const numbered = (texts, pressed, choose) =>
    segments(
      texts.map((text, i) => [`${i}`, text]),
      [`${pressed}`],
      (i) => choose(Number(i)),
    );
  const titles = grids.map((each) => each.title);
  fill(byId("methods"), ...numbered(titles, view.method, (method) => update({ method })));
  const maps = ["top tokens", ...grid.tracked.map((each) => `rank of ${each.name}`)];
  const pressed = view.followed < 0 ? view.tracked + 1 : -1;
  fill(byId("maps"), ...numbered(maps, pressed, (i) => update({ tracked: i - 1, followed: -1 })));
}

const choice = field("prompts");
choice.append(
  ...prompts.map(({ text }, i) => new Option(`${i + 1}. ${text.slice(0, 60)}`, `${i}`)),
);
choice.hidden = prompts.length === 1;
choice.onchange = () => turnTo(Number(choice.value));
addEventListener("keydown", (event) => event.key === "Escape" && follow(-1));
turnTo(0);
