/**
 * What is on screen, as a script or as a file. A file has the whole text, and its prompt's name.
 */

import { columnsOf, legendOf, methodColumn } from "../parts/columns.js";
import { button, byId, field, make } from "../parts/dom.js";
import { range } from "../parts/numbers.js";
import { forget, need, onScreen, redraw } from "./answers.js";
import { send } from "./api.js";
import { fillMenu, listenToMenu } from "./menu.js";
import { tell } from "./notices.js";
import { MOST_COLUMNS, pictureOfGrid } from "./picture.js";
import { readingCall } from "./questions.js";
import { showsDifference } from "./reading.js";
import { state } from "./state.js";
import { startOf } from "./texts.js";

/** @type {[string, string][]} */
const FILES = [
  ["csv", "The numbers as CSV"],
  ["png", "The figure"],
  ["html", "The offline page"],
];
const NOTHING_YET = "There is nothing to take away until the grid is there.";

/**
 * @typedef {{calls: Call[], name: string, fileOf: (values: any[]) => Blob | Promise<Blob>}} Wanted
 */
/** The file that is being made. @type {Wanted | null} */
let wanted = null;

export function listenToTakeaways() {
  listenToMenu("export");
}

/** It is the first thing that is drawn, so that a file waits for no other work. */
export function makeWantedFile() {
  if (!wanted) return;
  const { calls, name, fileOf } = wanted;
  const answers = calls.map((call) => need(call));
  const error = answers.find((answer) => answer.error)?.error;
  if (!error && answers.some(({ value }) => !value)) return;
  wanted = null;
  calls.forEach(forget);
  if (error) return tell(`The file was not made. ${error}`);
  Promise.resolve(fileOf(answers.map(({ value }) => value))).then((file) => {
    const href = URL.createObjectURL(file);
    make("a", { href, download: name }).click();
    URL.revokeObjectURL(href);
  });
}

/**
 * @param {Scene | undefined} scene
 * @param {Shown[]} readings those on screen
 * @param {{call: Call, top?: number}} [pair] the view of two prompts that stands in their place
 */
export function offerTakeaways(scene, readings, pair) {
  /** @param {string} form */
  function take(form) {
    if (pair) download(pair.call, form, form === "png" && pair.top ? `&top=${pair.top}` : "");
    else if (scene && readings.length) downloadGrid(scene, readings, form);
    else tell(NOTHING_YET);
  }
  fillMenu(
    "export",
    FILES.map(([form, text]) => [text, () => take(form)]),
  );
  byId("copy").onclick = () =>
    scene && (pair || readings.length)
      ? copyScript(scene).catch((error) => tell(error.message))
      : tell(NOTHING_YET);
}

/** Buttons for the files of one view. @param {Call} call */
export function downloads(call) {
  const links = [
    button("CSV", () => download(call, "csv")),
    button("Figure", () => download(call, "png")),
  ];
  return make("div", { className: "row end" }, ...links);
}

/**
 * @param {Call} call
 * @param {string} form
 */
function download(call, form, options = "", what = call.operation) {
  want([{ ...call, file: form + options }], `${what}.${form}`, ([file]) => file);
}

/**
 * @param {Scene} scene
 * @param {Shown[]} readings
 * @param {string} form
 */
function downloadGrid(scene, readings, form) {
  const { about, tokens, look, layer, position } = scene;
  const text = startOf(tokens, tokens.ids.length);
  const order = about.methods.map(({ name }) => name);
  const methods = readings
    .map(({ grid }) => grid.method)
    .sort((a, b) => order.indexOf(a) - order.indexOf(b));
  const positions = form === "png" && state.compares ? position : "all";
  /** @param {Record<string, Json>} more */
  const calls = (more) =>
    methods.map((method) => readingCall(scene, text, { method, positions, ...more }));
  const [after, before] = [calls({}), showsDifference(scene) ? calls({ edits: [] }) : []];
  const what = `${state.compares ? "comparison" : methods[0]}${before.length ? "-difference" : ""}`;
  if (form !== "png") {
    const view = {
      ...look,
      layer,
      position,
      compares: state.compares,
      method: readings[0].grid.method,
    };
    const sides = {
      after: after.map((call) => call.arguments),
      before: before.map((call) => call.arguments),
    };
    return download({ operation: "grid", arguments: { ...sides, view } }, form, "", what);
  }
  if (positions === "all" && tokens.ids.length > MOST_COLUMNS)
    return tell(
      `A figure holds ${MOST_COLUMNS} positions at most. Export the numbers, or the offline page.`,
    );
  const title = tokens.pieces.join("");
  want([...after, ...before], `${what}.png`, (/** @type {Grid[]} */ grids) => {
    const all = after.map((_, index) => ({
      grid: grids[index],
      before: grids[after.length + index],
    }));
    const { grid } = all[0];
    const columns =
      positions === "all"
        ? columnsOf(all[0], look, range(0, grid.positions.length))
        : all.map((shown) => methodColumn(shown, look, 0));
    const method = positions === "all" ? `${grid.title}. ` : "";
    return pictureOfGrid(grid.layers, columns, [
      title,
      grid.about,
      method + legendOf(all[0], look),
    ]);
  });
}

/**
 * @param {Call[]} calls
 * @param {string} ending of the file's name
 * @param {Wanted["fileOf"]} fileOf
 */
function want(calls, ending, fileOf) {
  const prompt = state.isChat ? (state.turns.at(-1)?.content ?? "") : state.prompt;
  const words = prompt.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["prompt"];
  const name = `${[...words.join("-")].slice(0, 48).join("")}.${ending}`;
  wanted = { calls: calls.map((call) => ({ ...call, isUrgent: true })), name, fileOf };
  tell();
  redraw();
}

/** @param {Scene} scene */
async function copyScript({ layer, position }) {
  const calls = [...onScreen].map(([name, { call, value }]) => {
    const { positions } = /** @type {Partial<Grid>} */ (value);
    const holdsCell = name !== "second" && (positions?.includes(position) ?? true);
    return { name, ...call, holds_cell: holdsCell };
  });
  const { script } = await (await send("python", { calls, layer, position })).json();
  // A browser gives no clipboard to a page on another machine's plain HTTP.
  const isCopied = await navigator.clipboard?.writeText(script).then(
    () => true,
    () => false,
  );
  byId("copied").textContent = isCopied
    ? "Copied. It gives the numbers on screen."
    : "Copy this script.";
  field("script").value = script;
  /** @type {HTMLDialogElement} */ (byId("script-dialog")).showModal();
  if (!isCopied) field("script").select();
}
