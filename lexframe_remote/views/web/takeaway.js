/** What is on screen, as a script or as a file. */

import { onScreen, remarks } from "./answers.js";
import { send } from "./api.js";
import { byId, field, fill } from "./dom.js";
import { callOf, readingCall } from "./questions.js";
import { state } from "./state.js";

/** @param {Scene | undefined} scene undefined while the grid is awaited */
export function offerTakeaways(scene) {
  field("copy").disabled = field("export").disabled = !scene;
  if (!scene) return;
  byId("copy").onclick = () => showingErrors(copyScript(scene));
  field("export").onchange = () => {
    const form = field("export").value;
    field("export").value = "";
    download(gridCall(scene, {}), form);
    if (state.shows === "difference" && scene.edits.length)
      download(gridCall(scene, { edits: [] }), form, "-before");
  };
}

/**
 * @param {Call} call
 * @param {string} form
 */
export function download(call, form, suffix = "") {
  async function fetchFile() {
    const response = await send(`${call.operation}?as=${form}`, call.arguments);
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), {
      href,
      download: `${call.operation}${suffix}.${form}`,
    }).click();
    URL.revokeObjectURL(href);
  }
  showingErrors(fetchFile());
}

/**
 * @param {Scene} scene
 * @param {Record<string, Json>} changes
 */
function gridCall(scene, changes) {
  const shown = onScreen.get("reading")?.arguments.method ?? state.method;
  if (!state.compares) return readingCall(scene, { method: shown, ...changes });
  const { method: _, ...shared } = readingCall(scene, changes).arguments;
  return callOf("compare", { ...shared, methods: state.compared, positions: scene.position });
}

/** @param {Scene} scene */
async function copyScript({ layer, position }) {
  const calls = [...onScreen].map(([name, call]) => ({ name, ...call }));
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

/** @param {Promise<void>} work */
function showingErrors(work) {
  fill(byId("page-error"));
  work.catch((error) =>
    fill(byId("page-error"), ...remarks({ error: error.message, lasts: true })),
  );
}
