// An image with labeled boxes, and arrows for the highlighted relations.
import { createElement, createSvgElement, setStyles } from "./dom.js";

export const computeArea = ([left, top, right, bottom]) => (right - left) * (bottom - top);
export const clamp = (value, min, max) => Math.max(min, Math.min(value, max));
const formatPercent = (fraction) => `${100 * fraction}%`;

export class ImageView {
  /** `image` has the `width` and `height` that box coordinates refer to, and an optional `url`. */
  constructor(image, altText = "") {
    this.image = image;
    this.items = [];
    this.boxLayer = createElement("div", { class: "box-layer" });
    this.overlay = createSvgElement("svg", { class: "overlay", "aria-hidden": "true" });
    this.frame = createElement(
      "div",
      { class: "frame", style: { "--aspect": image.width / image.height } },
      image.url && createElement("img", { src: image.url, alt: altText, draggable: "false" }),
      this.overlay,
      this.boxLayer,
    );
    this.element = createElement("div", { class: "image-view" }, this.frame);
    new ResizeObserver(() => this.positionLabels()).observe(this.frame);
  }

  /** Each object has a `name`, a `color`, a `box` and an optional `attributeText`. */
  setObjects(objects) {
    this.items = objects.map(({ name, color, box, attributeText }, index) => {
      const common = { "data-object": index, style: { "--color": color } };
      const outline = createElement("div", { class: "box", ...common });
      const label = createElement("span", { class: "box-label", "aria-hidden": "true", "data-attributes": attributeText || null, ...common }, name);
      return { box, outline, label };
    });
    this.items.forEach(({ box }, index) => this.setBox(index, box));
    // Smaller boxes are stacked on top, so that they receive pointer events.
    const stackedItems = this.items.toSorted((a, b) => computeArea(b.box) - computeArea(a.box));
    this.boxLayer.replaceChildren(...stackedItems.map((item) => item.outline), ...stackedItems.map((item) => item.label));
    this.positionLabels();
  }

  setBox(index, box) {
    this.items[index].box = box;
    const [left, top, right, bottom] = this.scaleBox(box, 1, 1);
    setStyles(this.items[index].outline, {
      left: formatPercent(left), top: formatPercent(top), width: formatPercent(right - left), height: formatPercent(bottom - top),
    });
  }

  /** Clip `box` to the image and scale it to a frame of `width` by `height`. */
  scaleBox(box, width, height) {
    return box.map((value, index) => (index % 2 ? clamp(value / this.image.height, 0, 1) * height : clamp(value / this.image.width, 0, 1) * width));
  }

  /** Place labels greedily, smallest box first. A label with no free position shows only when highlighted. */
  positionLabels() {
    const { clientWidth: width, clientHeight: height } = this.frame;
    const computeSortKey = ({ box, label }) => computeArea(box) * (label.classList.contains("highlighted") ? 1e-9 : 1);
    const measuredItems = this.items
      .filter(({ label }) => !label.classList.contains("filtered"))
      .sort((a, b) => computeSortKey(a) - computeSortKey(b))
      .map((item) => [item, item.label.offsetWidth, item.label.offsetHeight]);
    const occupiedRects = [];
    for (const [{ box, label }, labelWidth, labelHeight] of measuredItems) {
      const [left, top, right, bottom] = this.scaleBox(box, width, height);
      const candidates = [left, right - labelWidth].flatMap((x) => [top - labelHeight, top, bottom, bottom - labelHeight].map(
        (y) => [clamp(x, 0, width - labelWidth), clamp(y, 0, height - labelHeight)],
      ));
      const freePosition = candidates.find(([x, y]) => occupiedRects.every(
        (rect) => x >= rect[2] || x + labelWidth <= rect[0] || y >= rect[3] || y + labelHeight <= rect[1],
      ));
      const [x, y] = freePosition ?? candidates[0];
      if (freePosition) occupiedRects.push([x, y, x + labelWidth, y + labelHeight]);
      label.classList.toggle("overlapping", !freePosition);
      setStyles(label, { left: `${x}px`, top: `${y}px` });
    }
  }

  /** Dim the image outside the boxes of `objectIndices`, and draw an arrow for each [subject, object] of `pairs`. */
  drawOverlay(objectIndices, pairs) {
    const { clientWidth: width, clientHeight: height } = this.frame;
    const getScaledBox = (index) => this.scaleBox(this.items[index].box, width, height);
    this.overlay.setAttribute("viewBox", `0 0 ${width} ${height}`);
    if (!objectIndices.length) return this.overlay.replaceChildren();
    const id = `mask-${Math.random().toString(36).slice(2)}`;
    const cutouts = objectIndices.map(getScaledBox).map(
      ([x, y, right, bottom]) => createSvgElement("rect", { x, y, width: right - x, height: bottom - y }),
    );
    this.overlay.replaceChildren(
      createSvgElement("mask", { id }, createSvgElement("rect", { width, height, fill: "white" }), cutouts),
      createSvgElement("rect", { width, height, mask: `url(#${id})`, opacity: 0.5 }),
      ...pairs.flatMap((pair) => createArrow(pair.map(getScaledBox))),
    );
  }
}

function createArrow(boxes) {
  const [[x1, y1], [x2, y2]] = boxes.map(([left, top, right, bottom]) => [(left + right) / 2, (top + bottom) / 2]);
  const length = Math.hypot(x2 - x1, y2 - y1);
  if (length < 16) return [];
  const d = `M0 0H${length}m-9 -6l9 6l-9 6`;
  const transform = `translate(${x1} ${y1}) rotate(${(Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI})`;
  return ["arrow-outline", "arrow"].map((className) => createSvgElement("path", { class: className, d, transform }));
}
