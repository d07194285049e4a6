/** A grid of rows by columns, with one chosen cell. Layers run upward, to the model's output. */

import { button, fill, make, quiet, reveal, shaded } from "./dom.js";
import { within } from "./numbers.js";

/** How many positions are read and drawn at once. */
export const WINDOW = 24;

/** @type {Record<string, [rows: number, columns: number]>} */
const STEPS = { ArrowUp: [1, 0], ArrowDown: [-1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
/** @type {Record<string, number>} */
const TURNS = { PageUp: -1, PageDown: 1 };

/**
 * @typedef {object} Drawing
 * @property {string} label
 * @property {(number | string)[]} rows their names
 * @property {string} [corner] what the rows are, if not layers
 * @property {boolean} [runsDown] the first row is on top
 * @property {Column[]} columns
 * @property {boolean} [showsEnd] it scrolls to the last column, and not to the chosen one
 * @property {number} row of the chosen cell
 * @property {number} column which may lie outside the grid
 * @property {(row: number, column: number) => void} choose so may this column
 * @property {(row: number, column: number) => void} [open] on Enter or a double click
 * @property {(step: number) => void} [turn] on a page key, which else moves by a window
 */

/**
 * @param {HTMLElement} container
 * @param {Drawing} drawing
 */
export function drawGrid(container, drawing) {
  const { rows, columns, row, column } = drawing;
  const lines = rows.map((name, i) =>
    make(
      "tr",
      {},
      make("th", { scope: "row" }, String(name)),
      ...columns.map((_, j) => liveCell(drawing, i, j)),
    ),
  );
  const outputs = columns.flatMap(({ output }) => (output ? painted(make("td"), output) : []));
  const heads = columns.map(({ head, under }, j) =>
    make(
      "th",
      { scope: "col", className: j === column ? "chosen" : "", title: head },
      make("span", {}, head),
      make("small", {}, under),
    ),
  );
  const table = make(
    "table",
    { role: "grid", "aria-label": drawing.label, onkeydown: (event) => onKey(drawing, event) },
    outputs.length > 0 &&
      make("thead", {}, make("tr", {}, make("th", { scope: "row" }, "output"), ...outputs)),
    make("tbody", {}, ...(drawing.runsDown ? lines : lines.reverse())),
    make("tfoot", {}, make("tr", {}, make("th", {}, drawing.corner ?? "layer"), ...heads)),
  );
  fill(container, table);
  // By then the container is in the page.
  queueMicrotask(() => {
    const shown = drawing.showsEnd ? columns.length - 1 : within(column, columns.length);
    const sizes = [
      columns.length,
      container.clientWidth,
      container.clientHeight,
      table.offsetWidth,
    ];
    const place = JSON.stringify([row, columns[shown].under, sizes]);
    if (container.dataset.place !== place)
      reveal(container, table.querySelector(`[data-row="${row}"][data-column="${shown}"]`));
    container.dataset.place = place;
  });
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
  const { start, stop } = windowAround(index, count);
  return pager(start, stop, count, `${stop - start} of ${count} positions`, go);
}

/**
 * For a grid that shows a single position.
 * @param {number} index
 * @param {number} count
 * @param {(index: number) => void} go
 */
export function stepping(index, count, go) {
  return pager(index, index + 1, count, "Another position", go);
}

/**
 * @param {number} start
 * @param {number} stop
 * @param {number} count
 * @param {string} text
 * @param {(index: number) => void} go
 */
function pager(start, stop, count, text, go) {
  if (stop - start === count) return [];
  const earlier = button("‹", () => go(start - 1), "Earlier positions");
  const later = button("›", () => go(stop), "Later positions");
  earlier.disabled = start === 0;
  later.disabled = stop === count;
  return [earlier, quiet(text), later];
}

/**
 * @param {Drawing} drawing
 * @param {number} row
 * @param {number} column
 */
function liveCell(drawing, row, column) {
  const isEntry = column === within(drawing.column, drawing.columns.length);
  const element = make("td", {
    tabIndex: row === drawing.row && isEntry ? 0 : -1,
    onclick: (event) => ((event.detail === 2 && drawing.open) || drawing.choose)(row, column),
    "aria-selected": row === drawing.row && column === drawing.column,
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
  element.append(cell.text, ...(cell.value ? [make("small", {}, cell.value)] : []));
  element.title = cell.hint ?? "";
  element.classList.toggle("answer", Boolean(cell.isAnswer));
  element.classList.toggle("faint", Boolean(cell.isFaint));
  return shaded(element, cell.shade, cell.tone);
}

/**
 * @param {Drawing} drawing
 * @param {KeyboardEvent} event
 */
function onKey({ rows, columns, runsDown, row, choose, open, turn, ...drawing }, event) {
  if (event.altKey || event.metaKey) return; // the browser's Back and Forward
  const column = within(drawing.column, columns.length);
  const [step, pages] = [STEPS[event.key], TURNS[event.key]];
  if (step) choose(within(row + (runsDown ? -step[0] : step[0]), rows.length), column + step[1]);
  else if (pages && turn) turn(pages);
  else if (pages) choose(row, column + pages * WINDOW);
  else if (event.key === "Enter" || event.key === " ") open?.(row, column);
  else return;
  event.preventDefault();
}
