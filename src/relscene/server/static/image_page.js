// The image section. Its mode selects what is displayed: "prediction", "matches", "hit" or "corrections".
// State changes only inside queued tasks, so no action sees a half-opened image.
import { createButton, createElement, createThresholdSlider, downloadBlob, formatCount, getElement, setSliderValue } from "/viewer/dom.js";
import { ImageView } from "/viewer/image_view.js";
import { SceneView } from "/viewer/scene_view.js";
import { encodeAnnotatedImage, fetchJson, sendRequest } from "./api_client.js";
import { CorrectionHistory, describeRespellings, NO_REVISION } from "./correction_history.js";
import { Editor } from "./editor.js";
import { EMPTY_GRAPH } from "./graph_draft.js";
import { EMPTY_VOCABULARY, extendVocabulary, NameLists } from "./name_lists.js";
import { convertHitToGraph, convertMatchesToGraph, createQuerySummary } from "./query_results.js";
import { enqueueTask } from "./task_queue.js";

const MAX_MATCHES = 100;
const SAVING_DISABLED_TEXT = "The server was started without --save-to, so keep your work with Done, then Download.";
const HISTORY_STATUS = {
  restore: "Restored the earlier version.",
  remove: "Removed the saved corrections from the training data. You can restore them from History.",
};
const [modelSelect, topSelect, compareCheckbox, queryInput, downloadMenu, banner, content] =
  ["model", "top", "compare", "refer-query", "download", "banner", "content"].map(getElement);

export class ImagePage {
  file = null;
  image = null;
  history = null;
  editor = null;
  mode = "prediction";
  query = "";
  /** The search result that opened the image: `{ hit, query, report }`. */
  searchMatch = null;
  nameLists = new NameLists(getElement("names"), "/page/names", () => this.scheduleModelRender());
  /** Corrections that are not on the server: `{ graph, baseRevision, isDownloaded }`. */
  localCorrection = null;
  /** What is on screen. `baseRevision` is the saved revision that its graph derives from. */
  rendered = { key: null, model: null, scenes: [], views: [], titles: [], baseRevision: NO_REVISION };
  modelInfoCache = new Map();
  /** Null until the user moves the slider, so that each model's default applies. */
  threshold = null;

  constructor(config) {
    this.config = config;
    this.populateToolbar();
    this.addEventListeners();
  }

  populateToolbar() {
    const { models, filterDefaults, downloadFormats, maxUploadMegabytes } = this.config;
    getElement("limits").textContent = `JPEG, PNG, WebP, TIFF and more, up to ${maxUploadMegabytes} MB`;
    modelSelect.append(...models.map((name) => createElement("option", { value: name }, name)));
    for (const value of new Set([5, filterDefaults.top, 30, 100])) {
      topSelect.append(createElement("option", { value, selected: value === filterDefaults.top }, `≤ ${value}`));
    }
    // Triplet filtering depends on the threshold, so the model runs again when the slider is released.
    const previewThreshold = (value) => {
      this.threshold = value;
      for (const view of this.rendered.views) view.applyThreshold(value);
    };
    getElement("compare-field").before(createThresholdSlider(0, previewThreshold, () => this.scheduleRender()));
    for (const [format, [title, suffix]] of Object.entries(downloadFormats)) {
      const startDownload = () => {
        this.closeDownloadMenu();
        enqueueTask("Creating the file…", () => this.downloadGraphs(format, suffix));
      };
      getElement("formats").append(createButton([title, " ", createElement("span", { class: "hint" }, suffix)], startDownload));
    }
  }

  addEventListeners() {
    for (const control of [topSelect, compareCheckbox]) control.addEventListener("change", () => this.scheduleRender());
    modelSelect.addEventListener("change", () => {
      this.updateStaleState();
      this.scheduleModelRender();
    });
    getElement("correct").addEventListener("click", () => enqueueTask("", () => this.openEditor()));
    getElement("history").addEventListener("click", () => enqueueTask("", () => this.openHistory()));
    getElement("refer").addEventListener("submit", (event) => {
      event.preventDefault();
      const query = queryInput.value.trim();
      enqueueTask("Running the model…", () => this.renderMode(query ? "matches" : "prediction", { query }));
    });
    addEventListener("click", (event) => downloadMenu.contains(event.target) || (downloadMenu.open = false));
    downloadMenu.addEventListener("keydown", (event) => event.key === "Escape" && this.closeDownloadMenu());
    addEventListener("beforeunload", (event) => this.hasUnsavedChanges && event.preventDefault());
  }

  get hasUnsavedChanges() {
    return this.editor?.draft.isModified || (this.localCorrection && !this.localCorrection.isDownloaded);
  }

  confirmDiscard() {
    return !this.hasUnsavedChanges || confirm("Your corrections are not saved. Discard them?");
  }

  async openFile(sourceFile, searchMatch = null) {
    location.hash = "image";
    if (!this.confirmDiscard()) return;
    const { maxUploadMegabytes, canSave } = this.config;
    if (sourceFile.size > maxUploadMegabytes * 1e6) throw new Error(`${sourceFile.name} is over the limit of ${maxUploadMegabytes} MB.`);
    // With an in-memory copy, saving still works after the file is moved or changed.
    const file = new File([await sourceFile.arrayBuffer()], sourceFile.name);
    const image = await fetchJson("/page/preview", { body: file }).catch((error) => {
      throw new Error(error.message.replace(/^the image/, () => file.name));
    });
    const history = new CorrectionHistory(image, async (fields) => fetchJson("/api/corrections", {
      body: { ...(await encodeAnnotatedImage(file, fields.graph)), ...fields },
    }));
    if (canSave) await history.fetchVersions();
    Object.assign(this, { file, image, history, searchMatch, localCorrection: null, editor: null });
    getElement("file-name").textContent = file.name;
    getElement("toolbar").hidden = false;
    this.clearContent();
    scrollTo(0, 0);
    await this.renderMode(searchMatch ? "hit" : "corrections");
  }

  /** Display the model's output after the model or its names have changed. */
  scheduleModelRender() {
    enqueueTask("Running the model…", () => this.renderMode(this.mode === "matches" ? "matches" : "prediction"));
  }

  scheduleRender(mode) {
    enqueueTask(mode === "corrections" && this.hasCorrections ? "" : "Running the model…", () => this.renderMode(mode ?? this.mode));
  }

  /** Switch to `mode`, and update the content unless it already matches the controls. */
  async renderMode(mode, { query = this.query, status = "" } = {}) {
    if (this.editor) return;
    if (mode === "corrections" && !this.hasCorrections) mode = "prediction";
    if (mode !== "matches" && (this.mode === "matches" || !this.rendered.key)) queryInput.value = "";
    Object.assign(this, { mode, query });
    getElement("filters").disabled = mode !== "prediction";
    getElement("history").hidden = !this.history.versions.length;
    const params = { model: modelSelect.value, threshold: this.threshold, top: topSelect.value };
    const key = JSON.stringify([mode, query, params, compareCheckbox.checked, this.nameLists.lists]);
    if (key === this.rendered.key) return this.rendered.views.forEach((view) => view.applyThreshold(0));
    try {
      if (mode === "corrections") await this.renderCorrections(status);
      else if (mode === "hit") await this.renderHit();
      else if (mode === "matches") await this.renderMatches(params.model, query);
      else await this.renderPrediction(params, status);
      this.rendered.key = key;
    } catch (error) {
      // The previous graph would be mistaken for the result.
      this.clearContent();
      const button = mode === "matches" ? this.createModeButton("Clear", "prediction") : this.createModeButton("Try again", mode);
      setBanner([status, "The request failed."], button);
      throw error;
    } finally {
      this.rendered.model = params.model;
      this.updateStaleState();
    }
  }

  get hasCorrections() {
    return Boolean(this.localCorrection ?? this.history.currentGraph);
  }

  /** Hide the graph while it belongs to another model than the selected one. */
  updateStaleState() {
    getElement("image-page").classList.toggle("stale", this.rendered.model !== modelSelect.value);
  }

  async fetchModelInfo(name) {
    if (!this.modelInfoCache.has(name)) this.modelInfoCache.set(name, await fetchJson(`/api/models/${encodeURIComponent(name)}`));
    return this.modelInfoCache.get(name);
  }

  async renderPrediction(params, status) {
    const modelInfo = await this.fetchModelInfo(params.model);
    const { tasks, stages, description, default_threshold } = modelInfo;
    params.threshold ??= default_threshold;
    if (this.threshold === null) setSliderValue(getElement("threshold"), default_threshold);
    const canPredict = tasks.includes("sgdet");
    modelSelect.title = description;
    getElement("filters").disabled = !canPredict;
    getElement("compare-field").hidden = stages.length < 2;
    compareCheckbox.labels[0].textContent = `Compare ${stages.join(" and ")}`;
    const request = { query: { ...params, ...this.nameLists.selectModel(modelInfo) }, body: this.file };
    if (stages.length > 1 && compareCheckbox.checked) await this.renderGraphs(await fetchJson("/api/stages", request));
    else await this.renderGraphs({ prediction: canPredict ? await fetchJson("/api/predict", request) : EMPTY_GRAPH });
    const messages = [
      status,
      !canPredict && `${params.model} makes no graphs, but answers queries: type one, and press Find.`,
      canPredict && !this.rendered.scenes.at(-1).graph.relations.length && "No relation reaches the threshold.",
      canPredict && !params.threshold && "At 0 the list is not filtered: it is the ranked list that benchmarks score.",
      this.hasCorrections && "You have corrected this photo.",
    ];
    setBanner(messages, this.hasCorrections && this.createModeButton("Show the corrections", "corrections"));
  }

  async renderMatches(model, query) {
    const modelInfo = await this.fetchModelInfo(model);
    const params = { model, query, top: MAX_MATCHES, report: true, ...this.nameLists.selectModel(modelInfo) };
    const response = await fetchJson("/api/refer", { query: params, body: this.file });
    const matches = response.results;
    const graph = convertMatchesToGraph(matches, this.image, modelInfo.predicates);
    const summary = createQuerySummary(response, {
      found: `${matches.length} ${matches.length === 1 ? "match" : "matches"} for “${query}”.`,
      not_found: `Not there: nothing in this photo matches “${query}”.`,
    });
    await this.renderQueryResult(graph, [...graph.objects.keys()], summary, this.createModeButton("Clear", "prediction"));
  }

  /** The match comes from the index, so it is displayed even if the selected model would omit it. */
  async renderHit() {
    const { hit, query, report } = this.searchMatch;
    const subject = hit.object_indices.length ? "The highlighted part" : "The photo as a whole";
    const summary = createQuerySummary({ status: "found", report }, { found: `${subject} matches the search “${query}”.` });
    const button = this.createModeButton("Show the whole graph", "corrections");
    await this.renderQueryResult(convertHitToGraph(hit, this.image), hit.object_indices, summary, button);
  }

  async renderQueryResult(graph, objectIndices, summary, button) {
    if (graph.objects.length) await this.renderGraphs({ matches: graph });
    else this.clearContent();
    this.rendered.views[0]?.highlightMatch(objectIndices);
    banner.replaceChildren(summary, button);
  }

  async renderCorrections(status) {
    const { localCorrection, history } = this;
    await this.renderGraphs({ corrections: localCorrection?.graph ?? history.currentGraph }, localCorrection?.baseRevision ?? history.revision);
    const localStatus = localCorrection?.isDownloaded ? "You have downloaded these corrections." : "These corrections are not saved.";
    const save = () => enqueueTask("Saving…", () => this.saveCorrection(this.localCorrection));
    setBanner(
      localCorrection ? [status, localStatus] : [status || "These are your saved corrections."],
      this.createModeButton("Show the model’s graph", "prediction"),
      localCorrection && this.config.canSave && createButton("Save as training data", save, { class: "primary" }),
    );
  }

  /** Several graphs are displayed side by side under their titles. Correct edits the last one. */
  async renderGraphs(graphsByTitle, baseRevision = NO_REVISION) {
    const titles = Object.keys(graphsByTitle);
    const scenes = await fetchJson("/page/scenes", { body: { graphs: Object.values(graphsByTitle) } });
    const views = scenes.map((scene, index) => new SceneView(this.image, scene, titles.length > 1 ? titles[index] : undefined));
    this.rendered = { key: null, scenes, views, titles, baseRevision };
    content.replaceChildren(...views.map((view) => view.element));
  }

  /** Display the image without a graph. It sends no request, so it cannot fail. */
  clearContent() {
    this.rendered = { key: null, scenes: [{ graph: EMPTY_GRAPH, colors: [] }], views: [], titles: [], baseRevision: NO_REVISION };
    content.replaceChildren(createElement("div", { class: "placeholder" }, new ImageView(this.image, "The photo").element));
    banner.replaceChildren();
  }

  createModeButton(title, mode) {
    return createButton(title, () => {
      modelSelect.focus({ preventScroll: true }); // this button is about to be removed
      this.scheduleRender(mode);
    });
  }

  async openEditor() {
    if (this.editor || (this.mode !== "corrections" && !this.confirmDiscard())) return;
    const vocabulary = await this.fetchModelInfo(modelSelect.value).catch(() => EMPTY_VOCABULARY);
    const { scenes, baseRevision } = this.rendered;
    const { palette, canSave } = this.config;
    const requireValidForm = (callback) => () => editor.element.reportValidity() && callback();
    const saveEdits = () => enqueueTask("Saving…", () => this.saveCorrection({ graph: editor.draft.toGraph(), baseRevision }));
    const keepEdits = () => enqueueTask("", () => {
      if (!editor.draft.isModified) return this.closeEditor(this.mode);
      this.localCorrection = { graph: editor.draft.toGraph(), baseRevision };
      return this.closeEditor("corrections");
    });
    const discardEdits = () => {
      if (!editor.draft.isModified || confirm("Discard your changes?")) enqueueTask("", () => this.closeEditor(this.mode));
    };
    const editor = new Editor(this.image, scenes.at(-1), extendVocabulary(vocabulary, this.nameLists.lists), {
      palette,
      title: "Correct the graph",
      note: !canSave && SAVING_DISABLED_TEXT,
      actions: [
        createButton("Cancel", discardEdits),
        createButton("Done", requireValidForm(keepEdits)),
        canSave && createButton("Save as training data", requireValidForm(saveEdits), { class: "primary" }),
      ],
    });
    this.editor = editor;
    getElement("toolbar").hidden = true;
    banner.replaceChildren();
    content.replaceChildren(editor.element);
  }

  async closeEditor(mode, status) {
    this.editor = null;
    this.clearContent();
    getElement("toolbar").hidden = false;
    getElement("correct").focus();
    await this.renderMode(mode, { status });
  }

  /** The page's state changes only after the save has succeeded. */
  async saveCorrection(correction) {
    const result = correction && (await this.history.saveGraph(correction.graph, correction.baseRevision));
    getElement("history").hidden = !this.history.versions.length;
    if (!result) return;
    this.localCorrection = null;
    const messages = [`Saved. The training data holds ${formatCount(result.graphs, "photo")}.`, ...describeRespellings(result)];
    await this.closeEditor("corrections", messages.join(" "));
  }

  async openHistory() {
    if (this.editor) return;
    const action = await this.history.browseVersions(() => this.confirmDiscard());
    if (!action) return;
    if (action === "restore") this.localCorrection = null;
    this.clearContent();
    await this.renderMode("corrections", { status: HISTORY_STATUS[action] });
  }

  /** Download one file for each displayed graph. */
  async downloadGraphs(format, suffix) {
    const { scenes, titles } = this.rendered;
    const stem = this.file.name.replace(/\.[^.]*$/, "");
    for (const [index, { graph }] of scenes.entries()) {
      const response = await sendRequest(`/page/downloads/${format}`, { body: await encodeAnnotatedImage(this.file, graph) });
      downloadBlob(`${stem}${scenes.length > 1 ? `.${titles[index]}` : ""}${suffix}`, await response.blob());
    }
    // Without --save-to, downloading the graph file is how corrections are saved.
    if (format === "jsonl" && titles[0] === "corrections" && !this.config.canSave) {
      this.localCorrection.isDownloaded = true;
      this.rendered.key = null;
      await this.renderMode("corrections");
    }
  }

  closeDownloadMenu() {
    downloadMenu.open = false;
    downloadMenu.firstElementChild.focus();
  }
}

function setBanner(messages, ...buttons) {
  const text = messages.filter(Boolean).join(" ");
  banner.replaceChildren(...[text && createElement("span", {}, text), ...buttons].filter(Boolean));
}
