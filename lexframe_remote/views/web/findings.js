/** What the ledger, attribution and attention share: a wait, and a list of the largest values. */

import { remarks } from "./answers.js";
import { button, make, quiet, shadedBySign, signed } from "./dom.js";
import { download } from "./takeaway.js";

/** @typedef {{name: string, value: number, note?: string, actions: (Node | false)[]}} Finding */

/** @param {Answer<unknown>} answer */
export function waiting(answer) {
  return answer.error ? remarks(answer) : [quiet("Working…")];
}

/**
 * @param {Finding[]} findings
 * @param {number} count
 * @param {(value: number) => string} written
 */
export function largest(findings, count = 8, written = signed) {
  const listed = findings.toSorted((a, b) => Math.abs(b.value) - Math.abs(a.value)).slice(0, count);
  const lines = listed.map(({ name, value, note, actions }) =>
    make(
      "tr",
      {},
      make("th", {}, name),
      shadedBySign(
        make("td", { className: "value" }, written(value)),
        value,
        Math.abs(listed[0].value),
      ),
      make("td", { className: "quiet" }, note),
      make("td", {}, ...actions),
    ),
  );
  return make("table", { className: "list findings" }, ...lines);
}

/** @param {Call} call */
export function downloads(call) {
  const links = [
    button("CSV", () => download(call, "csv")),
    button("Figure", () => download(call, "png")),
  ];
  return make("div", { className: "row end" }, ...links);
}
