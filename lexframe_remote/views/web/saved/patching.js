/** A map of patching with no server, and the heads at the chosen position if it has them. */

import { cellTitle } from "../parts/details.js";
import { byId, fill, heading, make, quiet, switcher } from "../parts/dom.js";
import {
  drawHeadMap,
  largest,
  PATCHING_MEASURES,
  patchingColumns,
  patchingLegend,
} from "../parts/effects.js";
import { drawGrid, paging, windowAround } from "../parts/grid.js";
import { decimal, range, signed, within } from "../parts/numbers.js";
import { answerNotebook, changing, drawHeading, savedData } from "./shell.js";

/** @type {PatchingMap & {text: string, about: string}} */
const map = savedData();
const count = map.positions.length;
const view = { row: map.layers.length >> 1, column: count - 1, measure: "effects", head: "0.0" };
const update = changing(view, draw);
const headMap = make("div", { className: "grid small" });

function draw() {
  const { row, column, measure } = view;
  const { start, stop } = windowAround(column, count);
  drawGrid(byId("grid"), {
    label: "Layers by positions",
    rows: map.layers,
    columns: patchingColumns(map, measure, range(start, stop)),
    row,
    column: column - start,
    choose: (row, column) => update({ row, column: within(start + column, count) }),
  });
  const choose = (/** @type {string} */ measure) => update({ measure });
  fill(byId("choices"), switcher("Measure", PATCHING_MEASURES, measure, choose));
  fill(byId("legend"), patchingLegend(map, measure));
  fill(byId("paging"), ...paging(column, count, (column) => update({ column })));
  fill(byId("cell"), ...cellTitle(map.layers[row], map.positions[column], map.inputs[column]));
  fill(byId("panel"), outcome(), ...strongest(), quiet(map.caption));
}

function outcome() {
  const { row, column } = view;
  const effect = map.effects[row][column];
  if (effect === null) return quiet("Nothing is patched here.");
  const source = `${map.sourceInputs[column]} (${map.sourcePositions[column]})`;
  const change = `${signed(map.base)} to ${signed(map.base + effect)}`;
  const kl = decimal(map.kl[row][column]);
  return make(
    "p",
    {},
    `Patched from ${source}, ${map.title} goes from ${change}. The KL is ${kl}.`,
  );
}

function strongest() {
  if (map.headEffects) {
    const rows = range(0, map.layers.length).filter((row) => map.layers[row] > 0);
    const heads = {
      blocks: rows.map((row) => map.layers[row] - 1),
      effects: rows.map((row) => map.headEffects?.[row][view.column] ?? []),
      under: map.under,
    };
    const choose = (/** @type {string} */ head) => update({ head });
    if (rows.length)
      return [heading("Heads at this position"), drawHeadMap(headMap, heads, view.head, choose)];
  }
  const findings = map.effects.flatMap((effects, row) =>
    effects.map((value, column) => ({
      name: `${map.inputs[column]} (${map.positions[column]})`,
      value: value ?? 0,
      note: `layer ${map.layers[row]}`,
    })),
  );
  return [heading("The largest effects"), largest(findings)];
}

drawHeading(map);
fill(byId("meaning"), `The source: ${map.sourceText}`);
draw();
answerNotebook();
