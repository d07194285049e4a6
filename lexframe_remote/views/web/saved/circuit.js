/** A circuit with no server. A node or an edge that is picked shows its scores. */

import { byId, fill, heading, make, quiet, switcher } from "../parts/dom.js";
import { largest } from "../parts/effects.js";
import { drawGraph, GRAPH_KEY, pictureOf, sizesOf } from "../parts/graph.js";
import { signed } from "../parts/numbers.js";
import { answerNotebook, changing, drawHeading, savedData } from "./shell.js";

/** @type {Circuit & {text: string, about: string}} */
const circuit = savedData();
const view = { top: 0, picked: "" };
const update = changing(view, draw);

function draw() {
  const { picked } = view;
  const picture = pictureOf(circuit, view.top);
  const all = picture?.edges ?? circuit.first.map(([name, score]) => ({ name, score }));
  const own = picture?.edges.filter((edge) => [edge.name, edge.sender, edge.node].includes(picked));
  const marked = own?.length ? [picked, ...own.map(({ name }) => name)] : [];
  drawGraph(byId("grid"), circuit, picture, marked, (name) =>
    update({ picked: name === picked ? "" : name }),
  );
  const choose = (/** @type {string} */ top) => update({ top: Number(top) });
  fill(byId("choices"), switcher("Size", sizesOf(circuit), `${picture?.top}`, choose));
  const size = `The top ${picture?.top} of ${circuit.edges.toLocaleString("en")} edges`;
  fill(byId("legend"), picture && `${size}, less dead ends: ${all.length}. ${GRAPH_KEY}`);
  fill(byId("cell"), marked.length ? picked : "The strongest edges");
  const findings = (own?.length ? own : all).map(({ name, score }) => ({ name, value: score }));
  fill(
    byId("panel"),
    largest(findings, 16, (score) => signed(score, 3)),
    marked.length > 0 && heading("To test it"),
    marked.length > 0 && make("code", {}, `lfr.Patch("${picked}", position="all")`),
    quiet(circuit.caption),
  );
}

drawHeading(circuit);
document.body.classList.add("of-edges");
const ends = `${signed(circuit.base)} on the prompts, and ${signed(circuit.source)} on their sources`;
fill(byId("meaning"), `The mean ${circuit.metric} is ${ends}.`);
addEventListener("keydown", ({ key }) => key === "Escape" && update({ picked: "" }));
draw();
answerNotebook();
