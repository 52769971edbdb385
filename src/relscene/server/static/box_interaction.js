// Drawing, selecting, moving and resizing boxes with the pointer or the arrow keys.
import { createElement } from "/viewer/dom.js";
import { clamp, computeArea } from "/viewer/image_view.js";

const DRAG_THRESHOLD = 5; // screen pixels; a shorter movement is a click
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
// The indices of the box coordinates that each corner handle changes.
const CORNER_COORDINATES = { nw: [0, 1], ne: [2, 1], sw: [0, 3], se: [2, 3] };

export function createHandles() {
  return [...Object.keys(CORNER_COORDINATES), "move"].map((name) => createElement("span", { class: `handle ${name}`, "data-handle": name }));
}

const containsPoint = ([left, top, right, bottom], [x, y]) => left <= x && x <= right && top <= y && y <= bottom;

/** Translate `box` by `offset`, but not past the image's border. */
function translateBox(box, offset, { width, height }) {
  const clampedOffset = [width, height].map((imageSize, axis) => clamp(offset[axis], -box[axis], imageSize - box[axis + 2]));
  return box.map((value, index) => value + clampedOffset[index % 2]);
}

function resizeBox(box, offset, corner) {
  return box.map((value, index) => (CORNER_COORDINATES[corner].includes(index) ? value + offset[index % 2] : value));
}

/** Dragging a handle changes the selected box. Dragging anywhere else, also inside that box, draws a new one. */
export function enableBoxInteraction(editor) {
  const { draft, imageView: { frame } } = editor;
  const getImagePoint = ({ clientX, clientY }) => {
    const { left, top, width, height } = frame.getBoundingClientRect();
    return [((clientX - left) / width) * draft.width, ((clientY - top) / height) * draft.height];
  };
  let drag = null;

  frame.addEventListener("pointerdown", (event) => {
    if (event.button || !event.isPrimary) return;
    drag = { startEvent: event, start: getImagePoint(event), handle: event.target.dataset.handle, mergeKey: Symbol(), hasMoved: false };
    frame.setPointerCapture(event.pointerId);
  });

  frame.addEventListener("pointermove", (event) => {
    if (drag?.startEvent.pointerId !== event.pointerId) return;
    const { startEvent, start, handle, mergeKey } = drag;
    const point = getImagePoint(event);
    if (!drag.hasMoved) {
      if (Math.hypot(event.clientX - startEvent.clientX, event.clientY - startEvent.clientY) < DRAG_THRESHOLD) return;
      if (!handle) editor.addObject([...start, ...point], mergeKey);
      Object.assign(drag, { hasMoved: true, startBox: editor.selectedBox });
    }
    const offset = point.map((value, axis) => value - start[axis]);
    if (!handle) editor.setSelectedBox([...start, ...point], mergeKey);
    else if (handle === "move") editor.setSelectedBox(translateBox(drag.startBox, offset, draft), mergeKey);
    else editor.setSelectedBox(resizeBox(drag.startBox, offset, handle), mergeKey);
  });

  frame.addEventListener("pointercancel", () => (drag = null));
  frame.addEventListener("pointerup", (event) => {
    if (drag?.startEvent.pointerId !== event.pointerId) return;
    const { hasMoved, handle, start } = drag;
    drag = null;
    if (hasMoved && !handle) editor.focusControl(`label-${editor.selectedIndex}`);
    if (hasMoved || handle) return;
    // Repeated clicks cycle through the boxes under the pointer by increasing area, then deselect.
    const getArea = (index) => computeArea(draft.objects[index].box);
    const candidates = [...draft.objects.keys()].filter((index) => containsPoint(draft.objects[index].box, start));
    candidates.sort((a, b) => getArea(a) - getArea(b));
    editor.selectObject(candidates[candidates.indexOf(editor.selectedIndex) + 1] ?? null, { scroll: true });
  });

  frame.addEventListener("keydown", (event) => {
    drag = null; // a key may deselect or remove the dragged box
    const box = editor.selectedBox;
    if (!box) return;
    if (event.key === "Delete" || event.key === "Backspace") editor.removeObject(editor.selectedIndex);
    if (!(event.key in ARROW_DIRECTIONS)) return;
    event.preventDefault();
    const offset = ARROW_DIRECTIONS[event.key].map((sign) => sign * Math.max(1, Math.round(draft.width / 200)));
    editor.setSelectedBox(event.shiftKey ? resizeBox(box, offset, "se") : translateBox(box, offset, draft), `keys-${editor.selectedIndex}`);
  });
}
