/** What the server is doing, and the way back to one that has been restarted. */

import { byId, field, refocus } from "../parts/dom.js";
import { forgetAll, isAsking, need, redraw, stopAsking } from "./answers.js";
import { send, useToken } from "./api.js";
import { tell } from "./notices.js";
import { isWriting, stopWriting } from "./writing.js";

const MILLISECONDS_BETWEEN_POLLS = 300;
let returns = 0;

export function listenToStatus() {
  byId("stop").onclick = () => {
    // Writing stops at a whole token, whose reading is still wanted.
    if (!isWriting()) return stopAsking();
    stopWriting();
    redraw();
  };
  addEventListener("tokenrefused", () => {
    byId("reconnect").hidden = false;
  });
  addEventListener("tokenchanged", () => {
    byId("reconnect").hidden = true;
    tell();
    forgetAll(); // it may serve another model now
    redraw();
  });
  addEventListener("focus", () => {
    returns += 1;
    redraw();
  });
  byId("reconnect").onsubmit = (event) => {
    event.preventDefault();
    useToken(field("address").value);
  };
  poll();
}

/** Whoever comes back to the page may have changed the model. Any answer would show that. */
export function checkModel() {
  if (returns) need({ operation: "model", arguments: { returns } });
}

export function drawStatus() {
  const isBusy = isAsking() || isWriting();
  document.body.dataset.busy = String(isBusy);
  if (!isBusy) show(null);
  if (isWriting()) byId("stop").hidden = false;
}

async function poll() {
  if (isAsking("model")) {
    const status = await send("status").then(
      (response) => response.json(),
      () => null,
    );
    if (isAsking()) show(status);
  }
  setTimeout(poll, MILLISECONDS_BETWEEN_POLLS);
}

/** @param {{questions: number, title: string | null, share: Maybe} | null} status */
function show(status) {
  if (!status && document.activeElement === byId("stop")) refocus(byId("asking"), "continue");
  byId("stop").hidden = byId("progress").hidden = !status;
  const others = status && status.questions > 1 ? ` (${status.questions - 1} waiting)` : "";
  byId("status").textContent = status ? `${titleOf(status)}${others}` : "";
  if (status?.share == null) byId("progress").removeAttribute("value");
  else byId("progress").setAttribute("value", `${status.share}`);
}

/**
 * A new token's reading is part of the writing, and a long wait is not.
 * @param {{title: string | null}} status
 */
function titleOf({ title }) {
  if (isWriting() && [null, "", "Reading", "Generating"].includes(title)) return "Writing";
  return title || "Working";
}
