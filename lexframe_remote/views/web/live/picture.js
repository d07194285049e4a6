/** A grid as a PNG, from the same cells as on screen. A long text runs on in bands. */

import { make, shaded } from "../parts/dom.js";
import { WINDOW } from "../parts/grid.js";
import { range } from "../parts/numbers.js";

/** Past this a browser has no canvas for it. */
export const MOST_COLUMNS = 20 * WINDOW;
const [LINE, CHARACTER, MARGIN, LABELS] = [16, 7, 16, 48];
const [NARROWEST, WIDEST, LEAST_WIDTH, LONGEST_CAPTION] = [7, 26, 620, 3000];
/** Safari's limit on a canvas. */
const MOST_PIXELS = 2 ** 24;
const FONT = '11.5px ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace';

/**
 * @param {number[]} layers
 * @param {Column[]} columns
 * @param {string[]} captions the first is the title
 * @returns {Promise<Blob>}
 */
export function pictureOfGrid(layers, columns, captions) {
  const bands = range(0, Math.ceil(columns.length / WINDOW)).map((band) =>
    columns.slice(band * WINDOW, (band + 1) * WINDOW).map((column) => stackOf(column, layers)),
  );
  const widths = bands.map((band) => band.reduce((sum, { width }) => sum + width, LABELS));
  const width = Math.max(LEAST_WIDTH, ...widths);
  const [title, ...below] = captions.map((text) => wrapped(text, Math.floor(width / CHARACTER)));
  const labels = ["output", ...layers.toReversed().map(String), "layer", "", ""];
  const lines = title.length + 1 + bands.length * labels.length + below.flat().length;
  const { canvas, write, paint } = sheet(width + 2 * MARGIN, lines * LINE + 2 * MARGIN);
  let top = 0;
  for (const line of title) write(line, 0, top++, width, true);
  top += 1;
  for (const band of bands) {
    for (const [row, label] of labels.entries()) write(label.padStart(6), 0, top + row, LABELS);
    let left = LABELS;
    for (const { cells, width } of band) {
      for (const [row, cell] of cells.entries()) {
        if (row <= layers.length) paint(cell, left, top + row, width - 1);
        write(cell.text, left + 3, top + row, width - 6, cell.isAnswer);
      }
      left += width;
    }
    top += labels.length;
  }
  for (const line of below.flat()) write(line, 0, top++, width);
  return new Promise((resolve) => canvas.toBlob((file) => resolve(file ?? new Blob())));
}

/**
 * A column's cells from its output down to its head, and how wide they are.
 * @param {Column} column
 * @param {number[]} layers
 */
function stackOf({ output, cell, head, under }, layers) {
  /** @param {string} text @returns {Cell} */
  const plain = (text) => ({ text, shade: 0, tone: "top" });
  const own = range(0, layers.length).map(cell).toReversed();
  const cells = [output ?? plain(""), ...own, plain(head), plain(under)].map((each) => ({
    ...each,
    text: [each.text, each.value].filter(Boolean).join(" "),
  }));
  const longest = Math.max(NARROWEST, ...cells.map(({ text }) => text.length));
  return { cells, width: Math.min(longest, WIDEST) * CHARACTER + 8 };
}

/**
 * A white canvas, on which places are counted in pixels across and in lines down.
 * @param {number} width
 * @param {number} height
 */
function sheet(width, height) {
  const scale = Math.min(2, Math.sqrt(MOST_PIXELS / (width * height)));
  const canvas = make("canvas", { width: width * scale, height: height * scale });
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.scale(scale, scale);
  pen.translate(MARGIN, MARGIN);
  /** @param {string} text @param {number} left @param {number} line @param {number} room */
  function write(text, left, line, room, isBold = false) {
    Object.assign(pen, { font: `${isBold ? "bold " : ""}${FONT}`, fillStyle: "#1d2127" });
    pen.fillText(text, left, (line + 0.75) * LINE, room);
  }
  /** @param {Cell} cell @param {number} left @param {number} line @param {number} room */
  function paint(cell, left, line, room) {
    pen.fillStyle = colourOf(cell);
    pen.fillRect(left, line * LINE, room, LINE - 1);
  }
  return { canvas, write, paint };
}

/** @type {Map<string, string>} */
const colours = new Map();

/** As the style sheet has it in daylight. @param {Cell} cell */
function colourOf({ shade, tone }) {
  const key = `${tone} ${shade.toFixed(2)}`;
  if (!colours.has(key)) {
    const probe = shaded(make("div", { hidden: true }), shade, tone);
    probe.style.colorScheme = "light";
    document.body.append(probe);
    colours.set(key, getComputedStyle(probe).backgroundColor);
    probe.remove();
  }
  return colours.get(key) ?? "";
}

/** @param {string} text @param {number} length */
function wrapped(text, length) {
  const short = text.length > LONGEST_CAPTION ? `${text.slice(0, LONGEST_CAPTION)}…` : text;
  const line = new RegExp(`.{1,${length}}(?: |$)|.{1,${length}}`, "gu");
  return short.replaceAll("\n", "↵").match(line) ?? [];
}
