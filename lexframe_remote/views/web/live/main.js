/** The live page. Every change of the state, and every answer, draws all of it again. */

import { byId, fill, quiet } from "../parts/dom.js";
import { within } from "../parts/numbers.js";
import { askFor, forgetFailures, need, redraw } from "./answers.js";
import { betweenClicks } from "./clicks.js";
import { drawEditList, drawSteering } from "./edit-list.js";
import { anchorOldEdits, standingsIn } from "./edits.js";
import { drawFollowed, drawSearch, listenToFollowing, lookOf, stopFollowing } from "./following.js";
import { drawInspector } from "./inspector.js";
import { drawMethods, listenToMethods } from "./methods.js";
import { remarks, tell } from "./notices.js";
import { drawPair } from "./pair.js";
import { drawPrompt, drawTokens, EXAMPLES, listenToPrompt } from "./prompt.js";
import { callOf } from "./questions.js";
import { clearGrid, drawReading } from "./reading.js";
import { drawSecond, forgetSecond, listenToSecond, openSecond, pairView } from "./second.js";
import { drawSettings, listenToSettings } from "./settings.js";
import { adjust, readAddress, state } from "./state.js";
import { checkModel, drawStatus, listenToStatus } from "./status.js";
import { recall, store } from "./storage.js";
import { listenToTakeaways, makeWantedFile, offerTakeaways } from "./takeaway.js";
import { hasPrompt, needTokens, typedPrompt, writingOf } from "./texts.js";
import { drawTranscript } from "./transcript.js";
import { stopWriting, writeOn } from "./writing.js";

/**
 * Where the chosen layer starts, as a share of the depth: late enough for an answer to be there.
 */
const FIRST_LAYER = 0.8;
const UNREADABLE = "Part of this address could not be read. Check that all of it was copied.";

function drawAll() {
  try {
    askFor(draw);
    fill(byId("page-error"));
  } catch (error) {
    const cause = "The page cannot show what this address holds. Go back, or pick an example.";
    fill(byId("page-error"), ...remarks({ error: cause, lasts: true }));
    throw error;
  } finally {
    drawStatus();
  }
}

/** The model is asked in the order in which the views are drawn. */
function draw() {
  makeWantedFile();
  byId("grid").ariaBusy = byId("panel").ariaBusy = "true";
  offerTakeaways(undefined, []);
  const about = drawControls();
  const text = about && needText(about);
  if (!text) return;
  const standings = standingsIn(text);
  const edits = standings.flatMap((each) => each.placed ?? []);
  const scene = { ...text, standings, edits, look: lookOf(text.about) };
  drawSteering(scene);
  if (!standings.some(({ isAwaited }) => isAwaited)) drawViews(scene);
  drawEditList(standings);
  drawTranscript(scene.about, scene);
  checkModel();
}

/** @param {Scene} scene */
function drawViews(scene) {
  const pair = pairView() ? drawPair(scene) : undefined;
  const readings = pairView() ? [] : drawReading(scene);
  const chosen = readings?.find(({ grid }) => !state.compares || grid.method === state.method);
  writeOn(scene);
  drawSecond(scene);
  const inspected = readings && drawInspector(scene, chosen?.grid);
  drawTokens(scene, inspected?.shades ?? []);
  drawFollowed(scene, readings?.[0]?.grid ?? inspected?.grid);
  offerTakeaways(scene, readings ?? [], pair);
  byId("grid").ariaBusy = byId("panel").ariaBusy = String(!readings);
}

/** Draws what needs no text. Returns what the model is, once that is known. */
function drawControls() {
  /** @type {Answer<About>} */
  const server = need(callOf("model", {}));
  const about = server.value;
  drawPrompt(about);
  drawSettings();
  openSecond(about);
  fill(byId("prompt-error"), ...remarks(server));
  if (!about) return undefined;
  fill(byId("about"), about.model, about.remote && " on NDIF");
  drawSearch(about);
  drawMethods(about);
  return about;
}

/**
 * The text's tokens and the chosen cell, which by default is at the end of what was typed.
 * @param {About} about
 * @returns {(Spelt & Chosen) | undefined}
 */
function needText(about) {
  const spelt = hasPrompt() ? needTokens(typedPrompt(), writingOf(about).ids) : {};
  const tokens = spelt.value;
  fill(byId("prompt-error"), ...remarks(spelt));
  if (!hasPrompt() || spelt.error) drawWithoutText(about);
  if (!tokens) return undefined;
  anchorOldEdits({ about, tokens });
  const layer = state.layer < 0 ? Math.round(FIRST_LAYER * about.depth) : state.layer;
  const isChosen = state.position >= 0 && state.position < tokens.ids.length;
  const position = isChosen ? state.position : tokens.typed - 1;
  return { about, tokens, layer: within(layer, about.depth + 1), position };
}

/** @param {About} about */
function drawWithoutText(about) {
  stopWriting();
  clearGrid();
  forgetSecond();
  for (const id of ["tokens", "cell", "tabs", "panel", "grid-error", "followed"]) fill(byId(id));
  drawSteering(undefined);
  drawEditList();
  drawTranscript(about, undefined);
  const hint = state.isChat ? "Send a message to begin." : "Type a prompt, or pick an example.";
  fill(byId("grid"), !hasPrompt() && quiet(hint));
  byId("grid").ariaBusy = "false";
}

function openAddress() {
  stopWriting();
  forgetFailures();
  tell();
  const isWhole = readAddress();
  if (location.href.includes("#")) redraw();
  else adjust(Object.values(EXAMPLES)[0]);
  if (!isWhole) tell(UNREADABLE);
}

function switchTheme() {
  const root = document.documentElement.style;
  const isDark = root.colorScheme
    ? root.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.colorScheme = isDark ? "light" : "dark";
  store("theme", root.colorScheme);
}

byId("unloaded").remove();
document.documentElement.style.colorScheme = recall("theme") ?? "";
byId("theme").onclick = switchTheme;
addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing && !document.querySelector("dialog[open]")) stopFollowing();
});
addEventListener("popstate", openAddress);
addEventListener("redraw", betweenClicks(drawAll));
listenToPrompt();
listenToSettings();
listenToMethods();
listenToFollowing();
listenToSecond();
listenToTakeaways();
listenToStatus();
openAddress();
