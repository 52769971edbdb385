// The entry point: section routing, file input (picker, paste, drop) and double-click protection.
import { getElement } from "/viewer/dom.js";
import { fetchJson } from "./api_client.js";
import { ImagePage } from "./image_page.js";
import { LabelingPage } from "./labeling_page.js";
import { initializeSearch } from "./search_page.js";
import { enqueueTask } from "./task_queue.js";

const SECTION_NAMES = ["labeling", "image", "search"];
const DOUBLE_TAP_INTERVAL_MS = 350;
const DOUBLE_TAP_DISTANCE = 20;
let imagePage = null;
let previousClick = null;

function showSection() {
  const activeName = SECTION_NAMES.find((name) => location.hash === `#${name}`) ?? "image";
  for (const name of SECTION_NAMES) {
    getElement(`${name}-page`).hidden = name !== activeName;
    document.querySelector(`nav [href="#${name}"]`).setAttribute("aria-current", name === activeName && "page");
  }
  if (activeName === "search") getElement("search-query").focus({ preventScroll: true });
}

function openFile(file) {
  if (file) enqueueTask("Opening the photo…", () => imagePage.openFile(file));
}

/** The first click of a double click can move another button, such as Save or the next ✕, under the pointer. */
function suppressRepeatedClick(event) {
  if (!event.detail) return; // keyboard or script
  const { timeStamp, clientX, clientY } = event;
  const control = event.target.closest("button, summary");
  // Touch screens do not always count taps in `detail`.
  const isDoubleTap = event.pointerType === "touch" && previousClick
    && timeStamp - previousClick.timeStamp < DOUBLE_TAP_INTERVAL_MS
    && Math.hypot(clientX - previousClick.clientX, clientY - previousClick.clientY) < DOUBLE_TAP_DISTANCE;
  const isRepeatable = control?.matches("[data-repeatable]") && control === previousClick?.control;
  previousClick = { control, timeStamp, clientX, clientY };
  if (control && (event.detail > 1 || isDoubleTap) && !isRepeatable) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", suppressRepeatedClick, { capture: true });
addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && !event.target.matches("[data-repeatable]")) event.preventDefault();
});

const fileInput = getElement("file");
for (const id of ["choose", "open"]) getElement(id).addEventListener("click", () => fileInput.click());
fileInput.addEventListener("change", () => {
  openFile(fileInput.files[0]);
  fileInput.value = "";
});
addEventListener("paste", (event) => openFile(event.clipboardData.files[0]));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("drag-over", type === "dragover");
    if (type === "drop") openFile(event.dataTransfer.files[0]);
  });
}
addEventListener("hashchange", showSection);
showSection();

enqueueTask("Connecting…", async () => {
  const config = await fetchJson("/page/config");
  imagePage = new ImagePage(config);
  initializeSearch(config, (file, searchMatch) => imagePage.openFile(file, searchMatch));
  if (!config.canLabel) return;
  document.querySelector('nav [href="#labeling"]').hidden = false;
  if (!location.hash) location.replace("#labeling");
  showSection();
  await new LabelingPage(config).resumeSession();
});
