/** What the server is doing, and the way back to one that has been restarted. */

import { forgetAll, isAsking, redraw, stopAsking } from "./answers.js";
import { send, useToken } from "./api.js";
import { byId, field } from "./dom.js";
import { isWriting, stopWriting } from "./writing.js";

const MILLISECONDS_BETWEEN_POLLS = 300;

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
    forgetAll(); // it may serve another model now
    redraw();
  });
  byId("reconnect").onsubmit = (event) => {
    event.preventDefault();
    useToken(field("address").value);
  };
  poll();
}

export function drawStatus() {
  const isBusy = isAsking() || isWriting();
  document.body.dataset.busy = String(isBusy);
  if (!isBusy) show(null);
  if (isWriting()) byId("stop").hidden = false;
}

async function poll() {
  if (isAsking()) {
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
  byId("stop").hidden = byId("progress").hidden = !status;
  const others = status && status.questions > 1 ? ` (${status.questions - 1} waiting)` : "";
  byId("status").textContent = status
    ? `${isWriting() ? "Writing" : status.title || "Working"}${others}`
    : "";
  if (status?.share == null) byId("progress").removeAttribute("value");
  else byId("progress").setAttribute("value", `${status.share}`);
}
