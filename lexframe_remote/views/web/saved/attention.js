/** Attention with no server: every head, and the chosen one's weights under their tokens. */

import { byId, fill, heading, make, reveal } from "../parts/dom.js";
import { drawBlock, drawPattern, drawThumbnails, weightsOf } from "../parts/heads.js";
import { drawStrip } from "../parts/tokens.js";
import { answerNotebook, changing, drawHeading, savedData } from "./shell.js";

/** @type {Patterns & {text: string, about: string}} */
const patterns = savedData();
const { tokens, blocks, firstQuery } = patterns;
const named = patterns.shown.find((name) => blocks.includes(Number.parseInt(name, 10)));
const view = { head: named ?? `${blocks[blocks.length >> 1]}.0`, query: tokens.length - 1 };
const update = changing(view, draw);
const [pattern, block, heads] = [make("div"), make("div"), make("div")];

function draw() {
  const { head, query } = view;
  const chooseHead = (/** @type {string} */ head) => update({ head });
  const chooseQuery = (/** @type {number} */ at) => update({ query: Math.max(firstQuery, at) });
  drawStrip(byId("tokens"), tokens, query, weightsOf(patterns, head, query), chooseQuery);
  fill(
    byId("grid"),
    heading(`Head ${head}`, "each row is a query, and each column a key, in per cent"),
    drawPattern(pattern, patterns, view, chooseQuery),
    heading(`The heads of block ${head.split(".")[0]}, from ${tokens[query]} (${query})`),
    drawBlock(block, patterns, view, chooseHead),
  );
  fill(byId("panel"), drawThumbnails(heads, patterns, head, chooseHead));
}

drawHeading(patterns);
byId("grid").className = "sheet";
fill(byId("meaning"), "Click a token to shade what it reads, and a picture to choose a head.");
fill(byId("cell"), "All heads, as block.head");
draw();
answerNotebook();
const side = byId("inspector");
new ResizeObserver(() => reveal(side, side.querySelector("[aria-pressed=true]"))).observe(side);
