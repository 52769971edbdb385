// Renders the precomputed node-link layout. The lists are its accessible equivalent.
import { createElement, createSvgElement } from "./dom.js";

const DIAGRAM_MARGIN = 4;
const measuringContext = document.createElement("canvas").getContext("2d");

export function createDiagram({ diagram, names, colors, phrases, uniqueRelations }) {
  const [width, height] = diagram.size.map((length) => length + 2 * DIAGRAM_MARGIN);
  const edges = diagram.edges.map(({ relations, path, arrow, rect: [left, top, right, bottom] }) => {
    const lineHeight = (bottom - top) / relations.length;
    const isUnique = relations.some((index) => uniqueRelations.includes(index));
    return createSvgElement(
      "g",
      { class: isUnique ? "edge unique" : "edge", "data-relations": relations.join(" ") },
      createSvgElement("path", { class: "hit-area", d: path }),
      createSvgElement("path", { class: "line", d: path }),
      createSvgElement("polygon", { points: arrow }),
      createSvgElement("rect", { x: left, y: top, width: right - left, height: bottom - top, rx: 6 }),
      relations.map((index, line) => {
        const rect = [left, top + line * lineHeight, right, top + (line + 1) * lineHeight];
        return createFittedText(phrases[index], rect, 13, { "data-relations": index });
      }),
    );
  });
  const nodes = diagram.nodes.map(({ object, rect: [left, top, right, bottom] }) => createSvgElement(
    "g",
    { class: "node", "data-object": object, style: { "--color": colors[object] } },
    createSvgElement("rect", { x: left, y: top + 2, width: right - left, height: bottom - top - 4, rx: 8 }),
    createFittedText(names[object], [left + 5, top, right - 5, bottom], 14),
  ));
  const svg = createSvgElement(
    "svg",
    {
      viewBox: `${-DIAGRAM_MARGIN} ${-DIAGRAM_MARGIN} ${width} ${height}`, role: "img", "aria-label": "Diagram of the relations",
      style: { "--width": `${width}px`, "--diagram-aspect": width / height },
    },
    edges,
    nodes,
  );
  return createElement(
    "div",
    { class: "diagram card" },
    createElement("h2", {}, "Graph", diagram.note && createElement("small", {}, `shows ${diagram.note}`)),
    createElement("div", { class: "scroller" }, svg),
  );
}

/** Text that is too wide is truncated in the middle, because a name ends in its number. */
function createFittedText(text, [left, top, right, bottom], fontSize, attributes = {}) {
  measuringContext.font = `500 ${fontSize}px system-ui, sans-serif`;
  const characters = [...text];
  let displayText = text;
  for (let prefixLength = Math.min(characters.length - 5, 40); prefixLength > 0; prefixLength--) {
    if (measuringContext.measureText(displayText).width <= (right - left) * 1.15) break;
    displayText = `${characters.slice(0, prefixLength).join("")}…${characters.slice(-3).join("")}`;
  }
  const overflows = measuringContext.measureText(displayText).width > right - left;
  const scaling = overflows ? { textLength: right - left, lengthAdjust: "spacingAndGlyphs" } : {};
  const geometry = { x: (left + right) / 2, y: (top + bottom) / 2, "font-size": fontSize };
  const tooltip = displayText !== text && createSvgElement("title", {}, text);
  return createSvgElement("text", { ...geometry, ...scaling, ...attributes }, displayText, tooltip);
}
