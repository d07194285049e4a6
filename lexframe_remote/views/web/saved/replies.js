/** Replies with no server: those to one prompt side by side, in a column for each set of edits. */

import { byId, checkbox, fill, heading, make, quiet } from "../parts/dom.js";
import { answerNotebook, changing, drawHeading, offerPrompts, savedData } from "./shell.js";

/**
 * @typedef {Reply & {sample: number, seed: string, temperature: number, edits: string, model: string}} Sample
 */

/** @type {{prompts: {text: string, replies: Sample[]}[], about: string}} */
const { prompts, about } = savedData();
const view = { prompt: 0, showsTokens: false };
const update = changing(view, draw);
const search = make("input", {
  placeholder: "Find a word",
  "aria-label": "Find a word",
  dir: "auto",
});

function draw() {
  const { text, replies } = prompts[view.prompt];
  const hasModels = replies.some(({ model }) => model !== replies[0].model);
  const groups = Map.groupBy(replies, ({ model, edits }) =>
    [hasModels && `${model},`, edits || "without edits"].filter(Boolean).join(" "),
  );
  const columns = [...groups].map(([title, own]) => {
    const wanted = search.value.toLowerCase();
    const found = own.filter((reply) => reply.text.toLowerCase().includes(wanted));
    const count = wanted
      ? `${found.length} of ${own.length} hold “${search.value}”`
      : `${own.length}`;
    const cards = make("div", { className: "cards" }, ...found.map(card));
    return make("section", {}, heading(title, count), cards);
  });
  drawHeading({ text, about: hasModels ? "" : about });
  fill(byId("grid"), ...columns);
  const tokens = checkbox("Tokens", view.showsTokens, (showsTokens) => update({ showsTokens }));
  fill(byId("choices"), search, tokens);
}

/** @param {Sample} reply */
function card({ sample, seed, temperature, text, shown }) {
  const body = view.showsTokens
    ? make("p", { className: "tokens" }, ...shown.map((token) => make("span", {}, token)))
    : make("p", { className: "text", dir: "auto" }, text);
  const how = temperature ? `sample ${sample}, temperature ${temperature}, seed ${seed}` : "greedy";
  return make("article", {}, quiet(how), body);
}

document.body.classList.add("of-replies");
byId("grid").className = "sheet replies";
search.oninput = draw;
offerPrompts(prompts, (prompt) => update({ prompt }));
draw();
answerNotebook();
