/** A click is lost if its button is replaced between the press and the release. */

/** A press that opens a list, or drags, is not waited for. */
const LONGEST_CLICK_MILLISECONDS = 400;

/**
 * Returns a function that draws at once or, during a press, when that is over.
 * @param {() => void} draw
 */
export function betweenClicks(draw) {
  let pressTimer = 0;
  let isOwed = false;
  function release() {
    clearTimeout(pressTimer);
    pressTimer = 0;
    const wasOwed = isOwed;
    isOwed = false;
    if (wasOwed) draw();
  }
  function press() {
    clearTimeout(pressTimer);
    pressTimer = setTimeout(release, LONGEST_CLICK_MILLISECONDS);
  }
  addEventListener("pointerdown", press, { capture: true });
  addEventListener("pointercancel", release);
  addEventListener("click", release);
  return () => {
    isOwed = pressTimer !== 0;
    if (isOwed) document.body.dataset.busy = "true";
    else draw();
  };
}
