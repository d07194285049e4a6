/** The grid of layers by columns. Layers run upward, from the prompt to the model's output. */

import { button, fill, make, quiet, shaded } from "./dom.js";

/** How many positions are read and drawn at once. */
export const WINDOW = 24;

/** @type {Record<string, [rows: number, columns: number]>} */
const STEPS = {
  ArrowUp: [1, 0],
  ArrowDown: [-1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  PageUp: [0, -WINDOW],
  PageDown: [0, WINDOW],
};

/**
 * @typedef {object} Drawing
 * @property {string} label
 * @property {number[]} layers
 * @property {Column[]} columns
 * @property {number} row of the chosen cell
 * @property {number} column
 * @property {(row: number, column: number) => void} choose the column may lie outside the grid
 * @property {(row: number, column: number) => void} open on Enter or a double click
 */

/**
 * @param {HTMLElement} container
 * @param {Drawing} drawing
 */
export function drawGrid(container, drawing) {
  const { layers, columns, row, column } = drawing;
  const lines = layers.map((layer, i) =>
    make(
      "tr",
      {},
      make("th", { scope: "row" }, String(layer)),
      ...columns.map((_, j) => liveCell(drawing, i, j)),
    ),
  );
  const outputs = columns.map((each) => painted(make("td"), each.output));
  const heads = columns.map((each, j) =>
    make(
      "th",
      { scope: "col", className: j === column ? "chosen" : "", title: each.head },
      each.head,
      make("small", {}, each.under),
    ),
  );
  const table = make(
    "table",
    { role: "grid", "aria-label": drawing.label, onkeydown: (event) => onKey(drawing, event) },
    make("thead", {}, make("tr", {}, make("th", { scope: "row" }, "output"), ...outputs)),
    make("tbody", {}, ...lines.reverse()),
    make("tfoot", {}, make("tr", {}, make("th", {}, "layer"), ...heads)),
  );
  fill(container, table);
  const place = JSON.stringify([
    row,
    columns[column]?.under,
    columns.length,
    container.clientWidth,
    table.offsetWidth,
  ]);
  if (container.dataset.place !== place) {
    table
      .querySelector("[aria-selected=true]")
      ?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  container.dataset.place = place;
}

/**
 * The window that holds an index. Windows are counted from the end, so the last one is full.
 * @param {number} index
 * @param {number} count
 */
export function windowAround(index, count) {
  const stop = count - WINDOW * Math.floor((count - 1 - index) / WINDOW);
  return { start: Math.max(0, stop - WINDOW), stop };
}

/**
 * @param {number} index
 * @param {number} count
 * @param {(index: number) => void} go
 */
export function paging(index, count, go) {
  if (count <= WINDOW) return [];
  const { start, stop } = windowAround(index, count);
  const earlier = button("‹", () => go(start - 1), "Earlier positions");
  const later = button("›", () => go(stop), "Later positions");
  earlier.disabled = start === 0;
  later.disabled = stop === count;
  return [earlier, quiet(`${stop - start} of ${count} positions`), later];
}

/**
 * @param {number} index
 * @param {number} count
 */
export function within(index, count) {
  return Math.max(0, Math.min(index, count - 1));
}

/**
 * @param {Drawing} drawing
 * @param {number} row
 * @param {number} column
 */
function liveCell(drawing, row, column) {
  const isChosen = row === drawing.row && column === drawing.column;
  const element = make("td", {
    tabIndex: isChosen ? 0 : -1,
    onclick: (event) => (event.detail === 2 ? drawing.open : drawing.choose)(row, column),
    "aria-selected": isChosen,
    "data-key": "cell",
    "data-row": row,
    "data-column": column,
  });
  return painted(element, drawing.columns[column].cell(row));
}

/**
 * @param {HTMLElement} element
 * @param {Cell} cell
 */
function painted(element, cell) {
  element.append(...(cell.value ? [make("small", {}, cell.value)] : []), cell.text);
  element.title = cell.hint ?? "";
  element.classList.toggle("answer", Boolean(cell.isAnswer));
  element.classList.toggle("faint", Boolean(cell.isFaint));
  return shaded(element, cell.shade, cell.tone);
}

/**
 * @param {Drawing} drawing
 * @param {KeyboardEvent} event
 */
function onKey({ layers, row, column, choose, open }, event) {
  if (event.altKey || event.metaKey) return; // the browser's Back and Forward
  const step = STEPS[event.key];
  if (step) choose(within(row + step[0], layers.length), column + step[1]);
  else if (event.key === "Enter" || event.key === " ") open(row, column);
  else return;
  event.preventDefault();
}
