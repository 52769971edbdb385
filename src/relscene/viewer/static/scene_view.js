// One graph as an image, lists and a diagram, with linked highlighting.
import { createDiagram } from "./diagram.js";
import { createElement } from "./dom.js";
import { ImageView } from "./image_view.js";
import { createLists, isVisible, updateLists } from "./lists.js";

const MIN_PANORAMA_ASPECT = 2.5; // a wider image gets its own row
const LINKED_SELECTOR = "[data-object], [data-relations]";
const getRelationIndices = (element) => element.dataset.relations.split(" ").map(Number);
const getEndpoints = ({ subject, object }) => [subject, object];

/** Keep the relations that reach `threshold`, their objects, and the unrelated objects that reach it. */
function computeKeepMasks({ objects, relations }, threshold) {
  const relationMask = relations.map(({ score }) => (score ?? 1) >= threshold);
  const relatedIndices = new Set(relations.flatMap(getEndpoints));
  const keptIndices = new Set(relations.filter((_, index) => relationMask[index]).flatMap(getEndpoints));
  const objectMask = objects.map(({ score }, index) => (relatedIndices.has(index) ? keptIndices.has(index) : (score ?? 1) >= threshold));
  return { objectMask, relationMask };
}

/** Return the subgraph that is visible at `threshold`. */
export function filterGraph(graph, threshold) {
  const { objectMask, relationMask } = computeKeepMasks(graph, threshold);
  const objects = graph.objects.filter((_, index) => objectMask[index]);
  const remapIndex = (index) => objects.indexOf(graph.objects[index]);
  const relations = graph.relations
    .filter((_, index) => relationMask[index])
    .map((relation) => ({ ...relation, subject: remapIndex(relation.subject), object: remapIndex(relation.object) }));
  return { ...graph, objects, relations };
}

export class SceneView {
  /** `scene` is a view model from view_model.py. */
  constructor(image, scene, title) {
    const { graph, names, colors, attributes } = scene;
    this.graph = graph;
    this.pinnedElement = null;
    this.matchedIndices = [];
    this.imageView = new ImageView(image, `The photo, with boxes around ${names.length} objects`);
    this.imageView.setObjects(graph.objects.map(
      ({ box }, index) => ({ box, name: names[index], color: colors[index], attributeText: attributes[index] }),
    ));
    this.lists = createLists(scene);
    const aspect = image.width / image.height;
    const panels = [this.imageView.element, this.lists, names.length > 0 && createDiagram(scene)];
    const findTarget = (event) => event.target.closest(LINKED_SELECTOR);
    const highlightTarget = (event) => this.highlightElement(findTarget(event) ?? this.pinnedElement);
    const highlightPinned = () => this.highlightElement(this.pinnedElement);
    this.element = createElement(
      "section",
      {
        class: "scene",
        "aria-label": title ?? "Scene graph",
        onpointerover: (event) => event.pointerType === "touch" || highlightTarget(event),
        onpointerleave: highlightPinned,
        onfocusin: highlightTarget,
        onfocusout: highlightPinned,
        onclick: (event) => this.pinElement(findTarget(event) === this.pinnedElement ? null : findTarget(event)),
        onkeydown: (event) => event.key === "Escape" && this.pinElement(null),
      },
      title && createElement("h2", { class: "title" }, title),
      createElement("div", { class: aspect > MIN_PANORAMA_ASPECT ? "panels panorama" : "panels", style: { "--aspect": aspect } }, panels),
    );
    this.linkedElements = [...this.element.querySelectorAll(LINKED_SELECTOR)];
    this.applyThreshold(0);
  }

  applyThreshold(threshold) {
    const { objectMask, relationMask } = computeKeepMasks(this.graph, threshold);
    this.relationMask = relationMask;
    this.toggleClass("filtered", (index) => !objectMask[index], (indices) => !indices.some((index) => relationMask[index]));
    updateLists(this.lists);
    this.pinElement(this.pinnedElement && isVisible(this.pinnedElement) ? this.pinnedElement : null);
  }

  /** Keep one object or relation highlighted while the pointer is elsewhere. */
  pinElement(element) {
    this.pinnedElement = element;
    for (const entry of this.lists.querySelectorAll("button")) {
      entry.setAttribute("aria-pressed", ["object", "relations"].every((key) => entry.dataset[key] === element?.dataset[key]));
    }
    this.highlightElement(element);
  }

  /** Highlight these objects and the relations among them whenever nothing else is highlighted. */
  highlightMatch(objectIndices) {
    this.matchedIndices = objectIndices;
    this.pinElement(null);
  }

  /** Highlight a relation with its endpoints, or an object with its relations and their endpoints. */
  highlightElement(element) {
    const pairs = this.graph.relations.map(getEndpoints);
    const targetIndices = !element ? this.matchedIndices : element.dataset.object ? [Number(element.dataset.object)] : [];
    const isTarget = (index) => targetIndices.includes(index);
    const candidates = element?.dataset.relations
      ? getRelationIndices(element)
      : [...pairs.keys()].filter((index) => (element ? pairs[index].some(isTarget) : pairs[index].every(isTarget)));
    const relationIndices = candidates.filter((index) => this.relationMask[index]);
    const highlightedPairs = relationIndices.map((index) => pairs[index]);
    const objectIndices = [...new Set([...targetIndices, ...highlightedPairs.flat()])];
    this.toggleClass("highlighted", (index) => objectIndices.includes(index), (indices) => indices.some((index) => relationIndices.includes(index)));
    this.element.classList.toggle("has-highlight", objectIndices.length > 0);
    this.imageView.drawOverlay(targetIndices.length ? targetIndices : objectIndices, highlightedPairs);
    this.imageView.positionLabels();
  }

  toggleClass(className, matchesObject, matchesRelations) {
    for (const element of this.linkedElements) {
      const { object } = element.dataset;
      element.classList.toggle(className, object ? matchesObject(Number(object)) : matchesRelations(getRelationIndices(element)));
    }
  }
}
