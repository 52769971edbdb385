// The labeling section: one image of the directory in the editor, with navigation and progress.
// Every action that leaves an image first stores its edits, and stays on it if that fails.
import { createButton, createElement, getElement } from "/viewer/dom.js";
import { fetchJson, sendRequest } from "./api_client.js";
import { CorrectionHistory, describeRespellings } from "./correction_history.js";
import { Editor } from "./editor.js";
import { EMPTY_GRAPH } from "./graph_draft.js";
import { EMPTY_VOCABULARY, extendVocabulary, NameLists } from "./name_lists.js";
import { enqueueTask, isBusy } from "./task_queue.js";

const BASE_PATH = "/page/labeling";
const POLL_INTERVAL_MS = 3000;
const STATUS_TITLES = { pending: "To do", labeled: "Labelled", skipped: "Skipped", unreadable: "Unreadable" };
const [section, toolbar, filterSelect, orderSelect, banner, content] =
  ["page", "toolbar", "filter", "order", "banner", "content"].map((name) => getElement(`labeling-${name}`));

export class LabelingPage {
  /** The server's record of the displayed image. */
  image = null;
  editor = null;
  history = null;
  /** The saved revision that the editor's graph derives from. */
  baseRevision = null;
  modelVocabulary = EMPTY_VOCABULARY;
  pollTimer = null;

  constructor(config) {
    this.config = config;
    const reloadDraft = () => enqueueTask("Running the model…", () => (this.isModified ? this.updateProgress() : this.openImage({ step: 0 })));
    this.nameLists = new NameLists(getElement("labeling-names"), `${BASE_PATH}/names`, reloadDraft, { isSentInUrl: false });
    getElement("labeling-previous").addEventListener("click", () => this.moveBy(-1));
    getElement("labeling-next").addEventListener("click", () => this.moveBy(1));
    filterSelect.addEventListener("change", () => [this.image?.status, ""].includes(filterSelect.value) || this.moveBy(1));
    orderSelect.value = localStorage.getItem("labelingOrder") ?? orderSelect.value;
    orderSelect.addEventListener("change", () => localStorage.setItem("labelingOrder", orderSelect.value));
    addEventListener("keydown", (event) => this.handleKeyDown(event));
    addEventListener("beforeunload", (event) => this.isModified && event.preventDefault());
  }

  get isModified() {
    return Boolean(this.editor?.draft.isModified);
  }

  async resumeSession() {
    toolbar.hidden = false;
    this.modelVocabulary = await fetchJson(`/api/models/${encodeURIComponent(this.config.models[0])}`).catch(() => EMPTY_VOCABULARY);
    if (!(await this.openImage({ status: "pending" }))) await this.openImage({ step: -1 }, [await this.describeEnd("pending")]);
  }

  handleKeyDown(event) {
    const { key, target, repeat } = event;
    if (section.hidden || document.querySelector("dialog[open]") || event.isComposing || event.altKey || event.defaultPrevented) return;
    const isInField = target.matches("input, select");
    if (key === "Escape" && isInField) this.editor?.imageView.frame.focus({ preventScroll: true });
    const [movePrevious, moveNext] = [-1, 1].map((step) => () => this.moveBy(step));
    // A held key must not decide on images that the user has not seen.
    const ignoreRepeat = (action) => () => repeat || action();
    const confirmImage = ignoreRepeat(() => this.confirmImage());
    const shortcuts = event.ctrlKey || event.metaKey ? { enter: confirmImage } : { pageup: movePrevious, pagedown: moveNext };
    // With a selected box, these keys move it, or are text that was meant for its label.
    if (!event.ctrlKey && !event.metaKey && !isInField && !this.editor?.selectedBox) {
      Object.assign(shortcuts, {
        arrowleft: movePrevious, arrowright: moveNext,
        c: confirmImage, e: ignoreRepeat(() => this.confirmEmpty()), s: ignoreRepeat(() => this.skipImage()),
      });
    }
    const action = shortcuts[key?.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    action();
  }

  /** Run `task` unless another is pending, because it would then apply to an image that is not yet displayed. */
  runAction(task, { requiresValidForm = true } = {}) {
    if (isBusy()) return;
    if (document.activeElement.matches("input")) document.activeElement.blur(); // commits its pending value
    if (requiresValidForm && this.editor?.element.reportValidity() === false) return;
    enqueueTask("Loading…", task);
  }

  moveBy(step) {
    const status = filterSelect.value || null;
    this.runAction(() => (this.isModified ? this.saveAndMove(this.editor.draft.toGraph(), step, status) : this.moveOrStay(step, status)));
  }

  /** After a decision, the next image is one that still needs one, unless the filter selects others. */
  get nextStatus() {
    return filterSelect.value || "pending";
  }

  confirmImage() {
    if (this.editor) this.runAction(() => this.saveAndMove(this.editor.draft.toGraph(), 1, this.nextStatus));
  }

  confirmEmpty() {
    if (!this.editor || isBusy()) return;
    const hasOwnLabels = (this.isModified || this.image.status !== "pending") && this.editor.draft.objects.length > 0;
    if (hasOwnLabels && !confirm("Remove every box, and save this photo as empty?")) return;
    this.runAction(() => this.saveAndMove(EMPTY_GRAPH, 1, this.nextStatus), { requiresValidForm: false });
  }

  skipImage() {
    if (!this.editor || this.image.status === "labeled") return;
    this.runAction(async () => {
      const draft = this.isModified ? this.editor.draft.toGraph() : null;
      await sendRequest(`${BASE_PATH}/images/${this.image.key}/skip`, { body: { draft } });
      await this.moveOrStay(1, this.nextStatus);
    });
  }

  async saveAndMove(graph, step, status) {
    const result = await this.history.saveGraph(graph, this.baseRevision);
    if (!result) return;
    this.baseRevision = result.revision;
    await this.moveOrStay(step, status, describeRespellings(result));
  }

  async moveOrStay(step, status, messages = []) {
    if (await this.openImage({ step, status }, messages)) return;
    await this.openImage({ step: 0 }, [...messages, step < 0 ? "There is no earlier photo." : await this.describeEnd(status)]);
  }

  async describeEnd(status) {
    const { pending, skipped } = (await fetchJson(`${BASE_PATH}/progress`)).counts;
    if (status && status !== "pending") return `No other photo is ${STATUS_TITLES[status].toLowerCase()}.`;
    if (pending) return status ? "This is the last photo to do." : "This is the last photo. Choose “To do” for those that you passed.";
    const skippedHint = skipped ? " Choose “Skipped” to go through the skipped ones." : "";
    return `No photo is left to do.${skippedHint} To train, pass the --save-to directory to “relscene train --data”.`;
  }

  /** Display the image that `navigation` leads to, and return whether there is one. A failure changes nothing. */
  async openImage(navigation, messages = []) {
    const [image, { lists, usedNames }] = await Promise.all([
      fetchJson(`${BASE_PATH}/navigation`, { body: { key: this.image?.key, order: orderSelect.value, ...navigation } }),
      fetchJson(`${BASE_PATH}/names`),
    ]);
    this.nameLists.setLists(lists);
    if (image) {
      const vocabulary = extendVocabulary(extendVocabulary(this.modelVocabulary, usedNames), lists);
      const [history, editor] = image.preview ? await this.createEditor(image, vocabulary) : [null, null];
      Object.assign(this, { image, history, editor, baseRevision: history?.revision });
      content.replaceChildren(editor?.element ?? createElement("div", { class: "card row" }, createElement("h2", {}, createTitle(image))));
      scrollTo(0, 0);
    }
    banner.textContent = [...messages, image?.error].filter(Boolean).join(" ");
    await this.updateProgress();
    return Boolean(image);
  }

  async createEditor(image, vocabulary) {
    const { key, preview } = image;
    const history = new CorrectionHistory(preview, ({ graph, expected_revision }) => fetchJson(`${BASE_PATH}/images/${key}/graph`, {
      body: { graph, expected_revision, image_id: preview.id },
    }));
    await history.fetchVersions();
    const [scene] = await fetchJson("/page/scenes", { body: { graphs: [history.currentGraph ?? image.draft ?? EMPTY_GRAPH] } });
    const createAction = (title, shortcut, action, attributes) =>
      createButton([title, " ", createElement("kbd", { "aria-hidden": "true" }, shortcut)], action, { "aria-keyshortcuts": shortcut, ...attributes });
    const editor = new Editor(preview, scene, vocabulary, {
      palette: this.config.palette,
      idPrefix: "labeling-",
      title: createTitle(image, history.currentGraph?.objects.length === 0),
      actions: [
        history.versions.length > 0 && createButton("History", () => this.runAction(() => this.openHistory(), { requiresValidForm: false })),
        createAction("Skip", "S", () => this.skipImage(), { disabled: image.status === "labeled", title: "Leave it out of the training data" }),
        createAction("Empty", "E", () => this.confirmEmpty(), { title: "Save it as a negative: it has nothing to label" }),
        createAction("Confirm", "C", () => this.confirmImage(), { class: "primary", title: "Save this graph (Ctrl+Enter in a field)" }),
      ],
    });
    return [history, editor];
  }

  async openHistory() {
    if (this.isModified && !confirm("Restoring or removing a version discards your unsaved changes. Continue?")) return;
    if (await this.history.browseVersions(() => true)) await this.openImage({ step: 0 });
  }

  async updateProgress() {
    const { counts, rankedCount, isRanking } = await fetchJson(`${BASE_PATH}/progress`);
    const totalCount = Object.values(counts).reduce((sum, count) => sum + count);
    getElement("labeling-counts").textContent = [
      `${counts.labeled.toLocaleString()} of ${totalCount.toLocaleString()} labelled`,
      ...["skipped", "unreadable"].filter((status) => counts[status]).map((status) => `${counts[status].toLocaleString()} ${status}`),
    ].join(", ");
    getElement("labeling-ranking").textContent = isRanking ? `· ${rankedCount.toLocaleString()} ranked so far` : "";
    Object.assign(getElement("labeling-progress"), { max: totalCount, value: totalCount - counts.pending });
    clearTimeout(this.pollTimer);
    // A failed poll is not reported: the user's next action reports the same failure, and restarts the polling.
    if (isRanking) this.pollTimer = setTimeout(() => this.updateProgress().catch(() => {}), POLL_INTERVAL_MS);
  }
}

function createTitle({ name, position, status }, isEmpty = false) {
  const badge = createElement("span", { class: "image-status", "data-status": status }, isEmpty ? "Labelled as empty" : STATUS_TITLES[status]);
  return [badge, createElement("bdi", { title: name }, name), createElement("small", {}, `no. ${position}`)];
}
