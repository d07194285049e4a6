/**
 * A second prompt, whose states are patched into the first: by dragging, by Enter or by a button.
 */

import { columnsOf } from "../parts/columns.js";
import { byId, field, fill, make, segments } from "../parts/dom.js";
import { drawGrid, windowAround } from "../parts/grid.js";
import { range, within } from "../parts/numbers.js";
import { addEdit } from "./edits.js";
import { remarks, tell } from "./notices.js";
import { PAUSE_MILLISECONDS } from "./prompt.js";
import { needCalibrated, readingCall } from "./questions.js";
import { adjust, record, state, update } from "./state.js";
import { needTokens, secondPrompt } from "./texts.js";

/** @type {[string, string][]} */
const VIEWS = [
  ["grids", "Grids"],
  ["map", "Patching map"],
  ["circuit", "Circuit"],
];
const box = field("second-prompt");
let drawnSecond = "";
let typingTimer = 0;
let isLive = false;

export function listenToSecond() {
  byId("open-second").onclick = () => {
    update({ hasSecond: !state.hasSecond });
    box.focus();
  };
  byId("second-asking").onsubmit = (event) => {
    event.preventDefault();
    takeSecond(update);
  };
  box.onchange = () => takeSecond(update);
  box.oninput = () => {
    clearTimeout(typingTimer);
    if (isLive && box.value.trim())
      typingTimer = setTimeout(takeSecond, PAUSE_MILLISECONDS, update);
  };
}

/** Which view of the two prompts takes the place of the grids, if any. */
export function pairView() {
  return state.hasSecond && state.second && state.pairView !== "grids" ? state.pairView : "";
}

/** Before the first grid is drawn, since it takes half of its room. @param {About} [about] */
export function openSecond(about) {
  isLive = about?.remote === false && !pairView();
  byId("second-asking").hidden = !state.hasSecond;
  byId("second-grid").hidden = byId("patching").hidden = !state.hasSecond || pairView() !== "";
  byId("reading-choices").hidden = pairView() !== "";
  byId("open-second").ariaPressed = String(state.hasSecond);
  box.placeholder = state.isChat
    ? "Another last message, then Enter"
    : "A second prompt, then Enter";
  if (state.second !== drawnSecond) box.value = drawnSecond = state.second;
  /** @param {string} view */
  function show(view) {
    if (!box.value && view !== "grids")
      return tell("That view needs a second prompt. Type one first.");
    update({ pairView: view });
  }
  fill(byId("pair-views"), ...segments(VIEWS, [pairView() || "grids"], show));
}

/** Until it is drawn for a scene, nothing can be patched. */
export function forgetSecond() {
  byId("second-grid").onpointerdown = null;
  byId("patch").onclick = () => tell("A patch needs both prompts. Give them first.");
  for (const id of ["second-grid", "second-error", "patches-at"]) fill(byId(id));
}

/** @param {Scene} scene */
export function drawSecond(scene) {
  const container = byId("second-grid");
  if (!state.hasSecond || !state.second || pairView()) return forgetSecond();
  const spelt = needTokens(secondPrompt());
  const count = spelt.value?.ids.length ?? 0;
  const chosen = state.secondPosition < 0 ? count - 1 : within(state.secondPosition, count);
  const { start, stop } = windowAround(chosen, count);
  const changes = { positions: `${start}:${stop}`, track: [], edits: [] };
  const call = readingCall(scene, { prompt: secondPrompt(), ids: [] }, changes);
  /** @type {Answer<Grid>} */
  const read = spelt.value ? needCalibrated(scene.about, call, "second") : {};
  const grid = read.value;
  if (spelt.error || read.error) forgetSecond();
  fill(byId("second-error"), ...remarks(spelt), ...remarks(read));
  container.ariaBusy = String(!grid);
  if (spelt.error || read.error) return;
  const from = spelt.value && state.secondPosition >= 0 ? chosen : state.secondPosition;
  byId("patch").onclick = () => patch(scene, scene.layer, from, scene.position);
  if (!grid) return;
  const [source, into] = [grid.inputs[chosen - start], scene.tokens.shown[scene.position]];
  const where = `layer ${scene.layer} from ${source} (${chosen}) into ${into} (${scene.position}).`;
  fill(byId("patches-at"), "It puts ", make("b", {}, where));
  drawGrid(container, {
    label: "The second prompt's layers by positions",
    rows: grid.layers,
    columns: columnsOf({ grid }, { ...scene.look, followed: [] }, range(0, stop - start)),
    row: scene.layer,
    column: chosen - start,
    choose: (layer, column) => adjust({ layer, secondPosition: within(start + column, count) }),
    open: (layer, column) => patch(scene, layer, start + column, scene.position),
  });
  container.onpointerdown = (event) =>
    drag(event, (layer, column, onto) =>
      patch(scene, layer, start + column, onto ?? scene.position),
    );
}

/**
 * From the prompt that is in the box, whether or not that has been read.
 * @param {Scene} scene
 * @param {number} layer
 * @param {number} from
 * @param {number} position
 * @param {string} part
 */
export function patch(scene, layer, from, position, part = "state") {
  takeSecond(record);
  if (!state.second) return tell("A patch needs a second prompt. Type one first.");
  const source = { source: secondPrompt(), sourceText: state.second, source_position: from };
  addEdit(scene, { kind: "Patch", layer, ...(part !== "state" && { part }), ...source }, position, {
    layer,
  });
}

/** @param {typeof update} apply */
function takeSecond(apply) {
  clearTimeout(typingTimer);
  drawnSecond = box.value;
  apply({ second: box.value });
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
