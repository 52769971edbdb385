// The form that edits a graph's boxes, labels, attributes and relations beside its image.
import { createButton, createElement, getElement } from "/viewer/dom.js";
import { ImageView } from "/viewer/image_view.js";
import { createHandles, enableBoxInteraction } from "./box_interaction.js";
import { GraphDraft, replaceCoordinate } from "./graph_draft.js";
import { NameFieldFactory } from "./name_field.js";

const COORDINATE_NAMES = ["Left", "Top", "Right", "Bottom"];
const NOTICE_DURATION_MS = 6000;
const HELP_TEXT = "Drag on the photo to draw a box. Click a box to select it, and again for the box behind. "
  + "Drag a corner to resize it, or ✥ to move it. Enter in a label focuses its box: arrow keys move it, and with Shift resize it.";

export class Editor {
  selectedIndex = null;

  /**
   * `vocabulary.predicates` maps each predicate to the phrase that is displayed and typed for it.
   * `actions` are the buttons after Undo. `idPrefix` keeps the element ids of two editors distinct.
   */
  constructor(image, scene, vocabulary, { palette, title, actions, note, idPrefix = "" }) {
    this.idPrefix = idPrefix;
    this.draft = new GraphDraft(image, scene, palette, () => (this.undoButton.disabled = !this.draft.isModified));
    this.phraseByPredicate = new Map(Object.entries(vocabulary.predicates));
    this.imageView = new ImageView(image);
    Object.assign(this.imageView.frame, { tabIndex: 0, role: "application", ariaLabel: "The photo. Arrow keys move the selected box." });
    enableBoxInteraction(this);

    const notice = createElement("p", { class: "notice", role: "status" });
    let noticeTimer;
    const reportRespelling = (name, spelling) => {
      notice.textContent = `Changed “${name}” to “${spelling}”, the spelling already in use.`;
      clearTimeout(noticeTimer);
      noticeTimer = setTimeout(() => notice.replaceChildren(), NOTICE_DURATION_MS);
    };
    this.labelFields = new NameFieldFactory("label", idPrefix, vocabulary.objects, reportRespelling);
    this.attributeFields = new NameFieldFactory("attributes", idPrefix, vocabulary.attributes, reportRespelling, { isList: true });
    this.predicateFields = new NameFieldFactory("predicate", idPrefix, [...this.phraseByPredicate.values()], reportRespelling);
    this.coordinateInputs = COORDINATE_NAMES.map((_, index) => this.createCoordinateInput(index));
    this.objectRows = createElement("div", { class: "rows" });
    this.relationRows = createElement("div", { class: "rows" });
    this.undoButton = createButton("Undo", () => this.undoChange(), { disabled: true, "data-repeatable": true });
    this.addRelationButton = createButton("Add relation", () => this.addRelation(), { id: `${idPrefix}add-relation` });

    const coordinateLabels = this.coordinateInputs.map((input, index) => createElement("label", {}, COORDINATE_NAMES[index], input));
    const boxControls = createElement(
      "div",
      { class: "box-controls" },
      createElement("div", { class: "coordinates", role: "group", "aria-label": "The selected box" }, coordinateLabels),
      createElement("p", { class: "hint" }, HELP_TEXT),
    );
    const createSection = (heading, ...children) => createElement("section", { class: "card" }, createElement("h2", {}, heading), children);
    this.element = createElement(
      "form",
      {
        class: "scene editor",
        onsubmit: (event) => event.preventDefault(),
        onkeydown: (event) => this.handleKeyDown(event),
      },
      createElement("div", { class: "card row" }, createElement("h2", { tabindex: -1 }, title), createElement("div", { class: "actions" }, this.undoButton, actions)),
      note && createElement("p", {}, note),
      createElement(
        "div",
        { class: "panels" },
        createElement("div", { class: "image-panel" }, this.imageView.element, boxControls),
        createElement(
          "div",
          { class: "forms" },
          createSection("Objects", this.objectRows, createButton("Add box", () => this.addCenteredObject(), { id: `${idPrefix}add-box` })),
          createSection("Relations", this.relationRows, this.addRelationButton),
        ),
      ),
      notice,
      [this.labelFields, this.attributeFields, this.predicateFields].map(({ datalist }) => datalist),
    );
    this.renderRows();
  }

  get selectedBox() {
    return this.draft.objects[this.selectedIndex]?.box;
  }

  handleKeyDown(event) {
    if (event.key === "Escape") {
      if (this.coordinateInputs.includes(event.target)) this.renderCoordinates(); // reverts the typed value
      else this.selectObject(null);
    }
    if (event.key === "z" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      this.undoChange();
    }
  }

  focusControl(id) {
    getElement(this.idPrefix + id)?.focus();
  }

  undoChange() {
    const focusedId = document.activeElement.id;
    // Blurring an input commits its pending value, which must happen before the undo.
    if (document.activeElement.matches("input")) document.activeElement.blur();
    this.draft.undoChange();
    this.renderRows();
    getElement(focusedId)?.focus();
    if (!this.element.contains(document.activeElement) || document.activeElement.disabled) this.imageView.frame.focus();
  }

  selectObject(index, { scroll = false } = {}) {
    this.selectedIndex = index;
    this.renderHighlight();
    this.renderCoordinates();
    if (scroll) this.objectRows.children[index]?.scrollIntoView({ block: "nearest" });
  }

  setSelectedBox(box, mergeKey) {
    this.draft.setBox(this.selectedIndex, box, mergeKey);
    this.imageView.setBox(this.selectedIndex, this.selectedBox);
    this.imageView.positionLabels();
    this.renderCoordinates();
  }

  addObject(box, mergeKey) {
    this.selectedIndex = this.draft.addObject(box, mergeKey);
    this.renderRows();
  }

  addCenteredObject() {
    const { width, height } = this.draft;
    this.addObject([0.35 * width, 0.35 * height, 0.65 * width, 0.65 * height]);
    this.focusControl(`label-${this.selectedIndex}`);
  }

  removeObject(index) {
    this.draft.removeObject(index);
    this.selectedIndex = null;
    this.renderRows();
  }

  addRelation() {
    const { draft } = this;
    const subject = this.selectedIndex ?? 0;
    draft.applyChange(() => draft.relations.push({ subject, predicate: "", object: subject ? 0 : 1 }));
    this.renderRows();
    this.focusControl(`subject-${draft.relations.length - 1}`);
  }

  /** Recreate all rows. Typing calls only renderNames, which preserves the focus and the caret. */
  renderRows() {
    const { objects, relations } = this.draft;
    if (this.selectedIndex >= objects.length) this.selectedIndex = null;
    this.objectRows.replaceChildren(...objects.map((object, index) => this.createObjectRow(object, index)));
    this.relationRows.replaceChildren(...relations.map((relation, index) => this.createRelationRow(relation, index)));
    this.addRelationButton.disabled = objects.length < 2;
    this.renderNames();
    this.renderCoordinates();
  }

  renderNames() {
    const names = this.draft.getNodeNames();
    this.imageView.setObjects(this.draft.objects.map((object, index) => ({ ...object, name: names[index] })));
    names.forEach((name, index) => (this.objectRows.children[index].querySelector(".number").textContent = name.split(".").pop()));
    this.draft.relations.forEach((relation, index) => {
      for (const select of this.relationRows.children[index].querySelectorAll("select")) {
        select.replaceChildren(...names.map((name) => new Option(name)));
        select.selectedIndex = relation[select.dataset.role];
      }
    });
    this.renderHighlight();
  }

  /** Highlight the two objects of `pair`, or else the selected box with its handles. */
  renderHighlight(pair = null) {
    const highlightedIndices = pair ?? (this.selectedIndex === null ? [] : [this.selectedIndex]);
    this.imageView.items.forEach(({ outline, label }, index) => {
      for (const element of [outline, label]) element.classList.toggle("highlighted", highlightedIndices.includes(index));
      outline.replaceChildren(...(index === this.selectedIndex && !pair ? createHandles() : []));
      this.objectRows.children[index]?.classList.toggle("selected", index === this.selectedIndex);
    });
    this.element.classList.toggle("has-selection", highlightedIndices.length > 0);
    this.imageView.drawOverlay(pair ?? [], pair ? [pair] : []);
    this.imageView.positionLabels();
  }

  renderCoordinates() {
    const box = this.selectedBox;
    this.coordinateInputs.forEach((input, index) => Object.assign(input, { value: box?.[index] ?? "", disabled: !box }));
  }

  createCoordinateInput(index) {
    const commitValue = ({ target }) => {
      if (this.selectedBox && target.value) this.setSelectedBox(replaceCoordinate(this.selectedBox, index, target.valueAsNumber));
      else this.renderCoordinates();
    };
    return createElement("input", { type: "number", step: "any", id: `${this.idPrefix}coordinate-${index}`, onchange: commitValue });
  }

  createObjectRow(object, index) {
    const { draft } = this;
    const labelInput = this.labelFields.createInput(index, [object.label], "Label", ([label = ""], input) => {
      draft.applyChange(() => (object.label = label), input);
      this.renderNames();
    });
    const attributeInput = this.attributeFields.createInput(index, object.attributes, "Attributes, separated by commas", (names, input) => {
      draft.applyChange(() => (object.attributes = names), input);
    });
    for (const input of [labelInput, attributeInput]) {
      input.addEventListener("focus", () => this.selectObject(index));
      // Tab cannot lead to this row's box, because it selects every row that it passes.
      input.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && setTimeout(() => this.imageView.frame.focus()));
    }
    const removeRow = () => {
      this.removeObject(index);
      this.focusControl(draft.objects[index] ? `remove-object-${index}` : "add-box");
    };
    return createElement(
      "div",
      { class: "object-row", role: "group", "aria-label": `Object ${index + 1}` },
      createElement("span", { class: "number", style: { "--color": object.color } }),
      createElement("div", { class: "fields" }, labelInput, attributeInput),
      createButton("✕", removeRow, { id: `${this.idPrefix}remove-object-${index}`, class: "icon", "aria-label": "Remove object", title: "Remove it and its relations" }),
    );
  }

  createRelationRow(relation, index) {
    const { draft, phraseByPredicate } = this;
    const highlightPair = () => this.renderHighlight([relation.subject, relation.object]);
    const clearHighlight = () => this.renderHighlight();
    const validatePair = () => objectSelect.setCustomValidity(relation.subject === relation.object ? "Choose two different objects." : "");
    const setPair = (subject, object) => {
      draft.applyChange(() => Object.assign(relation, { subject, object }));
      this.renderNames();
      validatePair();
      highlightPair();
    };
    const [subjectSelect, objectSelect] = [["subject", "Subject"], ["object", "Object"]].map(([role, title]) => createElement("select", {
      id: `${this.idPrefix}${role}-${index}`, "data-role": role, "aria-label": title,
      onchange: () => setPair(subjectSelect.selectedIndex, objectSelect.selectedIndex),
    }));
    const phrase = phraseByPredicate.get(relation.predicate) ?? relation.predicate;
    const predicateInput = this.predicateFields.createInput(index, [phrase], "Predicate", ([text = ""], input) => {
      const predicate = phraseByPredicate.has(text) ? text : [...phraseByPredicate].find((entry) => entry[1] === text)?.[0];
      draft.applyChange(() => (relation.predicate = predicate ?? text), input);
    });
    const removeRow = () => {
      draft.applyChange(() => draft.relations.splice(index, 1));
      this.renderRows();
      this.focusControl(draft.relations[index] ? `remove-relation-${index}` : "add-relation");
    };
    validatePair();
    return createElement(
      "div",
      {
        class: "relation-row", role: "group", "aria-label": `Relation ${index + 1}`,
        onfocusin: highlightPair, onpointerenter: highlightPair, onfocusout: clearHighlight, onpointerleave: clearHighlight,
      },
      createElement("div", { class: "fields" }, subjectSelect, predicateInput, objectSelect),
      createButton("⇄", () => setPair(relation.object, relation.subject), { class: "icon", "aria-label": "Swap subject and object", title: "Swap" }),
      createButton("✕", removeRow, { id: `${this.idPrefix}remove-relation-${index}`, class: "icon", "aria-label": "Remove relation", title: "Remove" }),
    );
  }
}
