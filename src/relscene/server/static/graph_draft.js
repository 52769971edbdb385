// The editable copy of a graph, with an undo stack. Boxes are always clipped to the image.
import { clamp } from "/viewer/image_view.js";

export const EMPTY_GRAPH = { objects: [], relations: [] };
const MIN_BOX_SIZE = 1;

export class GraphDraft {
  undoStack = [];
  lastMergeKey = null;

  constructor({ width, height }, { graph, colors }, palette, onChange) {
    Object.assign(this, { width, height, palette, onChange });
    this.objects = graph.objects.map(
      ({ label, box, attributes = [] }, index) => ({ label, box: this.clipBox(box), attributes, color: colors[index] }),
    );
    this.relations = graph.relations.map(({ subject, predicate, object }) => ({ subject, predicate, object }));
  }

  get isModified() {
    return this.undoStack.length > 0;
  }

  /** Consecutive changes with the same `mergeKey`, such as the keystrokes of a word, are one undo step. */
  applyChange(mutate, mergeKey = Symbol()) {
    if (mergeKey !== this.lastMergeKey) this.undoStack.push(structuredClone([this.objects, this.relations]));
    this.lastMergeKey = mergeKey;
    mutate();
    this.onChange();
  }

  undoChange() {
    if (this.isModified) [this.objects, this.relations] = this.undoStack.pop();
    this.lastMergeKey = null;
    this.onChange();
  }

  clipBox(box) {
    const [[left, right], [top, bottom]] = [this.width, this.height].map((imageSize, axis) => {
      const [min, max] = [box[axis], box[axis + 2]].map((value) => Math.round(10 * value) / 10).sort((a, b) => a - b);
      const start = clamp(min, 0, imageSize - MIN_BOX_SIZE);
      return [start, clamp(max, start + MIN_BOX_SIZE, imageSize)];
    });
    return [left, top, right, bottom];
  }

  setBox(index, box, mergeKey) {
    this.applyChange(() => (this.objects[index].box = this.clipBox(box)), mergeKey);
  }

  addObject(box, mergeKey) {
    const countUses = (color) => this.objects.filter((object) => object.color === color).length;
    const color = this.palette.reduce((best, candidate) => (countUses(candidate) < countUses(best) ? candidate : best));
    this.applyChange(() => this.objects.push({ label: "", box: this.clipBox(box), attributes: [], color }), mergeKey);
    return this.objects.length - 1;
  }

  /** Remove an object and its relations, and reindex the other relations. */
  removeObject(index) {
    const remapIndex = (endpoint) => endpoint - (endpoint > index);
    this.applyChange(() => {
      this.objects.splice(index, 1);
      this.relations = this.relations
        .filter(({ subject, object }) => subject !== index && object !== index)
        .map((relation) => ({ ...relation, subject: remapIndex(relation.subject), object: remapIndex(relation.object) }));
    });
  }

  /** Return person.1, person.2 and so on, like SceneGraph.node_names. */
  getNodeNames() {
    const labelCounts = new Map();
    return this.objects.map(({ label }) => {
      labelCounts.set(label, (labelCounts.get(label) ?? 0) + 1);
      return `${label || "unnamed"}.${labelCounts.get(label)}`;
    });
  }

  toGraph() {
    const { width, height, relations } = this;
    const objects = this.objects.map(({ label, box, attributes }) => ({ label, box, attributes }));
    return structuredClone({ width, height, objects, relations });
  }
}

/** Set one coordinate. If it crosses the opposite edge, the box is translated, so any typing order gives the typed box. */
export function replaceCoordinate(box, index, value) {
  const oppositeIndex = (index + 2) % 4;
  const direction = index < 2 ? 1 : -1;
  const result = box.with(index, value);
  if (direction * (box[oppositeIndex] - value) < MIN_BOX_SIZE) result[oppositeIndex] += value - box[index];
  return result;
}
