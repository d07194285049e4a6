/** Signed effects: the largest in a list, a map of heads, and the columns of a map of patching. */

import { NOTHING } from "./columns.js";
import { make, shadedBySign } from "./dom.js";
import { drawGrid } from "./grid.js";
import { decimal, largestOf, range, signed, within } from "./numbers.js";

/** @typedef {{name: string, value: number, note?: string, actions?: (Node | false)[]}} Finding */

/** @type {[string, string][]} */
export const PATCHING_MEASURES = [
  ["effects", "Effect"],
  ["kl", "KL"],
];

/**
 * @param {Finding[]} findings
 * @param {number} count
 * @param {(value: number) => string} written
 */
export function largest(findings, count = 8, written = signed) {
  const listed = findings.toSorted((a, b) => Math.abs(b.value) - Math.abs(a.value)).slice(0, count);
  const lines = listed.map(({ name, value, note, actions }) =>
    make(
      "tr",
      {},
      make("th", { title: name }, name),
      shadedBySign(
        make("td", { className: "value" }, written(value)),
        value,
        Math.abs(listed[0].value),
      ),
      make("td", { className: "quiet" }, note),
      make("td", {}, ...(actions ?? [])),
    ),
  );
  return make("table", { className: "list findings" }, ...lines);
}

/**
 * @param {HTMLElement} container
 * @param {{blocks: number[], effects: Maybe[][], under: number}} heads effects by block and head
 * @param {string} chosen a head's name
 * @param {(head: string) => void} choose
 * @param {(head: string) => void} [open]
 */
export function drawHeadMap(container, { blocks, effects, under }, chosen, choose, open) {
  const [most, count] = [largestOf(effects.flat()), effects[0].length];
  const [block, head] = chosen.split(".").map(Number);
  /** @param {number} row @param {number} column */
  const name = (row, column) => `${blocks[row]}.${within(column, count)}`;
  drawGrid(container, {
    label: "Blocks by heads",
    rows: blocks,
    corner: "block",
    columns: range(0, count).map((column) => ({
      head: `${column}`,
      under: "",
      cell: (row) => effectCell(effects[row][column], most, under, name(row, column)),
    })),
    row: Math.max(0, blocks.indexOf(block)),
    column: head,
    choose: (row, column) => choose(name(row, column)),
    open: (row, column) => open?.(name(row, column)),
  });
  return container;
}

/**
 * @param {PatchingMap} map
 * @param {string} measure
 * @param {number[]} columns their numbers in the map
 * @returns {Column[]}
 */
export function patchingColumns(map, measure, columns) {
  const most = largestOf((measure === "kl" ? map.kl : map.effects).flat());
  return columns.map((column) => {
    const [own, source] = [map.inputs[column], map.sourceInputs[column]];
    /** @param {number} row @returns {Cell} */
    function cell(row) {
      const kl = map.kl[row][column];
      if (measure !== "kl") return effectCell(map.effects[row][column], most, map.under, own);
      if (kl === null) return NOTHING;
      const shade = Math.abs(kl) / (most || 1);
      return { text: decimal(Math.abs(kl), 2), shade, tone: "nats", isFaint: kl < 0.005 };
    }
    const other = source === own ? "" : ` ← ${source ?? "none"}`;
    return { head: own, under: `${map.positions[column]}${other}`, cell };
  });
}

/**
 * @param {PatchingMap} map
 * @param {string} measure
 */
export function patchingLegend({ title, part, base, source, noiseNote }, measure) {
  const what = measure === "kl" ? "The KL from the unpatched output" : `The change in ${title}`;
  const ends = `It is ${signed(base)} unpatched, and ${signed(source)} in the source. ${noiseNote}`;
  return `${what} when that ${part} alone is the source's. ${measure === "kl" ? "" : ends}`;
}

/**
 * @param {Maybe} effect
 * @param {number} most
 * @param {number} under effects smaller than this may be rounding
 * @param {string} name
 * @returns {Cell}
 */
function effectCell(effect, most, under, name) {
  if (effect === null) return NOTHING;
  const size = Math.abs(effect);
  return {
    text: `${signed(effect)}${size && size < under ? "~" : ""}`,
    shade: size / (most || 1),
    tone: effect < 0 ? "down" : "up",
    hint: `${name}: ${signed(effect, 3)}`,
    isFaint: size < 0.005,
  };
}
