// The standalone page, which displays its embedded images one at a time.
import { createButton, createElement, createThresholdSlider, downloadBlob, getElement } from "./dom.js";
import { filterGraph, SceneView } from "./scene_view.js";

const entries = JSON.parse(getElement("entries").textContent);
const content = createElement("main", {}, createElement("p", { class: "hint" }, "This page holds no photos."));
let threshold = 0;
let sceneView = null;

function showEntry(index) {
  imageSelect.selectedIndex = (index + entries.length) % entries.length;
  const { image, scene } = entries[imageSelect.selectedIndex];
  sceneView = new SceneView(image, scene);
  content.replaceChildren(sceneView.element);
  sceneView.applyThreshold(threshold);
}

function downloadGraphs() {
  const lines = entries.map(({ scene }) => `${JSON.stringify(filterGraph(scene.graph, threshold))}\n`);
  downloadBlob("graphs.jsonl", new Blob(lines));
}

const imageSelect = createElement(
  "select",
  { "aria-label": "Photo", onchange: () => showEntry(imageSelect.selectedIndex) },
  entries.map(({ name }, index) => createElement("option", {}, `${index + 1} of ${entries.length}: ${name}`)),
);
const pager = createElement(
  "div",
  { class: "pager" },
  createButton("‹", () => showEntry(imageSelect.selectedIndex - 1), { "aria-label": "Previous photo" }),
  imageSelect,
  createButton("›", () => showEntry(imageSelect.selectedIndex + 1), { "aria-label": "Next photo" }),
);
const hasScores = entries.some(({ scene }) => scene.graph.relations.some(({ score }) => score != null));
const header = createElement(
  "header",
  { class: "bar" },
  entries.length > 1 ? pager : createElement("h1", {}, entries[0]?.name ?? "Scene graphs"),
  hasScores && createThresholdSlider(threshold, (value) => sceneView.applyThreshold((threshold = value))),
  createButton("Download", downloadGraphs, { title: "Download the graph file, filtered by the threshold" }),
);
document.body.append(header, content);
if (entries.length) showEntry(0);
