// A serial queue for every operation that changes the page's state, with progress and error display.
import { getElement } from "/viewer/dom.js";

const [progressMessage, errorAlert] = ["progress", "error"].map(getElement);
let lastTask = Promise.resolve();
let pendingCount = 0;

errorAlert.querySelector("button").addEventListener("click", () => (errorAlert.hidden = true));

export const isBusy = () => pendingCount > 0;

/** Run `task` after all earlier tasks, and display `message` while it runs. */
export function enqueueTask(message, task) {
  errorAlert.hidden = true;
  updatePendingCount(1);
  lastTask = lastTask.then(async () => {
    progressMessage.textContent = message;
    try {
      await task();
    } catch (error) {
      errorAlert.hidden = false;
      errorAlert.firstElementChild.textContent = error.message;
    }
    progressMessage.textContent = "";
    updatePendingCount(-1);
  });
}

function updatePendingCount(delta) {
  pendingCount += delta;
  document.body.ariaBusy = pendingCount > 0;
  // A pending task may save or close the editor, which would lose any edit made in the meantime.
  for (const editor of document.querySelectorAll(".editor")) {
    editor.inert = pendingCount > 0;
    if (!editor.inert && !editor.contains(document.activeElement)) editor.querySelector("h2").focus({ preventScroll: true });
  }
}
