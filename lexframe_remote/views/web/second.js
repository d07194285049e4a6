/** A second prompt, whose states are patched into the first: by dragging, by Enter or by a button. */

import { remarks } from "./answers.js";
import { columnOf } from "./columns.js";
import { byId, field, fill, make } from "./dom.js";
import { addEdit } from "./edits.js";
import { drawGrid, within } from "./grid.js";
import { needReading, needTokens, positionsAround } from "./questions.js";
import { adjust, state, update } from "./state.js";

let drawnSecond = "";

export function listenToSecond() {
  byId("open-second").onclick = () => {
    update({ hasSecond: !state.hasSecond });
    field("second-prompt").focus();
  };
  byId("second-asking").onsubmit = (event) => {
    event.preventDefault();
    update({ second: field("second-prompt").value, secondPosition: -1 });
  };
}

/** Before the first grid is drawn, since it takes half of its room. */
export function openSecond() {
  byId("second-asking").hidden = byId("second-grid").hidden = !state.hasSecond;
  byId("open-second").ariaPressed = String(state.hasSecond);
  if (state.second !== drawnSecond) field("second-prompt").value = drawnSecond = state.second;
}

/** @param {Scene} scene */
export function drawSecond(scene) {
  const container = byId("second-grid");
  field("patch").disabled = true;
  container.onpointerdown = null;
  fill(byId("second-error"));
  if (!state.hasSecond || !state.second) return fill(container);
  const spelt = needTokens(state.second);
  const count = spelt.value?.ids.length ?? 0;
  const chosen = within(state.secondPosition < 0 ? count : state.secondPosition, count);
  const positions = spelt.value && positionsAround(chosen, spelt.value);
  const read = positions
    ? needReading(scene, { prompt: state.second, positions, track: [], edits: [] }, "second")
    : {};
  const grid = read.value;
  fill(byId("second-error"), ...remarks(spelt), ...remarks(read));
  container.ariaBusy = String(!grid);
  if (!grid) return;
  /** @param {number} layer @param {number} column @param {number} position */
  const patch = (layer, column, position) => {
    const from = { source: state.second, source_position: grid.positions[column] };
    addEdit({ kind: "Patch", layer, ...from }, position, { layer });
  };
  drawGrid(container, {
    label: "The second prompt's layers by positions",
    layers: grid.layers,
    columns: grid.positions.map((_, column) => columnOf(grid, column, undefined, "")),
    row: scene.layer,
    column: chosen - grid.positions[0],
    choose: (layer, column) =>
      adjust({ layer, secondPosition: within(grid.positions[0] + column, count) }),
    open: (layer, column) => patch(layer, column, scene.position),
  });
  field("patch").disabled = false;
  byId("patch").onclick = () => patch(scene.layer, chosen - grid.positions[0], scene.position);
  container.onpointerdown = (event) =>
    drag(event, (layer, column, onto) => patch(layer, column, onto ?? scene.position));
}

/**
 * A state keeps its layer, so only the column of the cell that it is dropped on counts.
 * @param {PointerEvent} press
 * @param {(layer: number, column: number, position?: number) => void} drop
 */
function drag(press, drop) {
  const cell = press.target instanceof Element && press.target.closest("td[data-row]");
  if (!(cell instanceof HTMLElement) || press.button !== 0) return;
  const { row, column } = cell.dataset;
  const ghost = make("div", { className: "ghost" }, `${cell.textContent}, layer ${row}`);
  const listening = new AbortController();
  /** @param {PointerEvent} event */
  const columnUnder = ({ clientX, clientY }) =>
    document
      .elementFromPoint(clientX, clientY)
      ?.closest("#grid td[data-row]")
      ?.getAttribute("data-column");
  const unmark = () => byId("grid").querySelector(".target")?.classList.remove("target");
  /** @param {PointerEvent} event */
  function move(event) {
    document.body.append(ghost);
    ghost.style.translate = `${event.clientX + 10}px ${event.clientY + 10}px`;
    unmark();
    byId("grid")
      .querySelector(`[data-row="${row}"][data-column="${columnUnder(event)}"]`)
      ?.classList.add("target");
  }
  /** @param {PointerEvent} event */
  function end(event) {
    listening.abort();
    ghost.remove();
    unmark();
    const [onto, start] = [columnUnder(event), byId("grid").dataset.start];
    if (!onto || event.type !== "pointerup") return;
    drop(Number(row), Number(column), start ? Number(start) + Number(onto) : undefined);
  }
  addEventListener("pointermove", move, { signal: listening.signal });
  addEventListener("pointerup", end, { signal: listening.signal });
  addEventListener("pointercancel", end, { signal: listening.signal });
}
