/** The live page. Every change of the state, and every answer, draws all of it again. */

import { askFor, forgetFailures, need, redraw, remarks } from "./answers.js";
import { byId, fill, quiet } from "./dom.js";
import { drawEdits } from "./edits.js";
import { within } from "./grid.js";
import { drawInspector } from "./inspector.js";
import { drawMethods, follow, listenToMethods, spellTyped } from "./methods.js";
import { drawPrompt, drawTokens, EXAMPLES, listenToPrompt } from "./prompt.js";
import { callOf, needTokens, wholePrompt } from "./questions.js";
import { drawReading } from "./reading.js";
import { drawSecond, listenToSecond, openSecond } from "./second.js";
import { adjust, readAddress, state } from "./state.js";
import { drawStatus, listenToStatus } from "./status.js";
import { offerTakeaways } from "./takeaway.js";
import { drawWritten, listenToWriting, stopWriting, writeOn } from "./writing.js";

/** Where the chosen layer starts, as a share of the depth: late enough for an answer to be there. */
const FIRST_LAYER = 0.8;
const UNREADABLE = "Part of this address could not be read. Check that all of it was copied.";

function draw() {
  const scene = drawScene();
  const grid = scene && drawReading(scene);
  if (scene) {
    writeOn(scene);
    drawSecond(scene);
    drawTokens(scene, grid ? drawInspector(scene, grid) : []);
  }
  byId("grid").ariaBusy = byId("panel").ariaBusy = String(!grid);
  offerTakeaways(grid && scene);
}

/** Draws what comes before any reading. @returns {Scene | undefined} */
function drawScene() {
  /** @type {Answer<About>} */
  const server = need(callOf("model", {}));
  const about = server.value;
  drawPrompt(about);
  openSecond();
  fill(byId("prompt-error"), ...remarks(server));
  if (!about) return undefined;
  fill(byId("about"), about.model, about.remote && " on NDIF");
  spellTyped();
  drawMethods(about);
  if (state.isChat ? !state.turns.length : !state.prompt) return drawEmpty();
  const prompt = wholePrompt();
  const spelt = needTokens(prompt);
  const tokens = spelt.value;
  fill(byId("prompt-error"), ...remarks(spelt));
  if (spelt.error) stopWriting();
  drawWritten(tokens);
  if (!tokens) return undefined;
  const layer = state.layer < 0 ? Math.round(FIRST_LAYER * about.depth) : state.layer;
  const position = state.position < 0 ? tokens.ids.length : state.position;
  const cell = {
    layer: within(layer, about.depth + 1),
    position: within(position, tokens.ids.length),
  };
  const edits = drawEdits({ about, prompt, tokens, ...cell });
  return edits ? { about, prompt, tokens, ...cell, edits } : undefined;
}

function drawEmpty() {
  stopWriting();
  drawWritten();
  for (const id of ["tokens", "meaning", "legend", "paging", "cell", "tabs", "panel", "grid-error"])
    fill(byId(id));
  fill(
    byId("grid"),
    quiet(state.isChat ? "Send a message to begin." : "Type a prompt, or pick an example."),
  );
  return undefined;
}

function openAddress() {
  stopWriting();
  forgetFailures();
  fill(byId("page-error"), ...(readAddress() ? [] : remarks({ error: UNREADABLE, lasts: true })));
  if (location.href.includes("#")) redraw();
  else adjust(Object.values(EXAMPLES)[0]);
}

function switchTheme() {
  const root = document.documentElement.style;
  const isDark = root.colorScheme
    ? root.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.colorScheme = localStorage.theme = isDark ? "light" : "dark";
}

document.documentElement.style.colorScheme = localStorage.theme ?? "";
byId("theme").onclick = switchTheme;
byId("grid").addEventListener("keydown", (event) => event.key === "Escape" && follow(-1));
addEventListener("popstate", openAddress);
addEventListener("redraw", () => {
  try {
    askFor(draw);
  } catch (error) {
    const cause = "The page cannot show what this address holds. Go back, or pick an example.";
    fill(byId("page-error"), ...remarks({ error: cause, lasts: true }));
    throw error;
  }
  drawStatus();
});
listenToPrompt();
listenToWriting();
listenToMethods();
listenToSecond();
listenToStatus();
openAddress();
