// The relations and the objects as lists of buttons. Each list is one tab stop.
import { createButton, createElement } from "./dom.js";

const KEY_OFFSETS = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, End: Infinity, Home: -Infinity };

export const isVisible = (element) => !element.classList.contains("filtered");

export function createLists({ graph, names, attributes, colors, phrases, uniqueRelations }) {
  const createSpan = (className, ...children) => createElement("span", { class: className }, children);
  const createName = (index) => createElement("span", { class: "name", style: { "--color": colors[index] } }, names[index]);
  const createScore = ({ score }) => score != null && createSpan("score", score.toFixed(2));
  const createEntry = (dataAttributes, ...children) =>
    createButton(children, null, { "aria-pressed": "false", tabindex: -1, ...dataAttributes });
  const relationEntries = graph.relations.map((relation, index) => createEntry(
    { "data-relations": index, class: uniqueRelations.includes(index) && "unique" },
    createSpan("triplet", createName(relation.subject), " ", createSpan("predicate", phrases[index]), " ", createName(relation.object)),
    " ",
    uniqueRelations.includes(index) && createSpan("badge", "only here"),
    createScore(relation),
  ));
  const objectEntries = graph.objects.map((object, index) => createEntry(
    { "data-object": index },
    createName(index),
    " ",
    attributes[index] && createSpan("attributes", attributes[index]),
    " ",
    createScore(object),
  ));
  return createElement("div", { class: "lists card" }, createList("Relations", relationEntries), createList("Objects", objectEntries));
}

function createList(title, entries) {
  const moveFocus = (event) => {
    if (!(event.key in KEY_OFFSETS)) return;
    event.preventDefault();
    const visibleEntries = entries.filter(isVisible);
    const nextIndex = visibleEntries.indexOf(event.target) + KEY_OFFSETS[event.key];
    visibleEntries[Math.min(Math.max(nextIndex, 0), visibleEntries.length - 1)].focus();
  };
  const moveTabStop = (event) => entries.forEach((entry) => (entry.tabIndex = entry === event.target ? 0 : -1));
  return createElement(
    "section",
    { class: title.toLowerCase() },
    createElement("h2", {}, title, createElement("small")),
    createElement("div", { class: "entries", role: "toolbar", "aria-label": title, onkeydown: moveFocus, onfocusin: moveTabStop }, entries),
  );
}

/** Update each list's count and tab stop after filtering. */
export function updateLists(lists) {
  for (const section of lists.children) {
    const entries = [...section.querySelectorAll("button")];
    const visibleEntries = entries.filter(isVisible);
    for (const entry of entries) entry.tabIndex = entry === visibleEntries[0] ? 0 : -1;
    const isFiltered = visibleEntries.length < entries.length;
    section.querySelector("small").textContent = isFiltered ? `${visibleEntries.length} of ${entries.length}` : entries.length || "none";
  }
}
