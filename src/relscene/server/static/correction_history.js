// The saved versions of one image's graph, and the dialogs that guard every change to them.
import { createElement, formatCount, getElement, showDialog } from "/viewer/dom.js";
import { SceneView } from "/viewer/scene_view.js";
import { fetchJson, sendRequest } from "./api_client.js";

export const NO_REVISION = "";
const HTTP_CONFLICT = 409;
const CONFLICT_MESSAGE = "This photo has the saved corrections below, and yours are not based on them. "
  + "If you replace them, you can restore them from History.";
const [dialog, versionSelect, preview] = ["history-dialog", "version", "history-preview"].map(getElement);

export class CorrectionHistory {
  /** `postGraph({ graph, expected_revision, allow_empty })` sends one save request and returns its result. */
  constructor(image, postGraph) {
    Object.assign(this, { image, postGraph, path: `/page/corrections/${image.id}`, revision: NO_REVISION, versions: [] });
  }

  get currentGraph() {
    return this.revision === NO_REVISION ? null : this.versions[0].graph;
  }

  async fetchVersions() {
    ({ revision: this.revision, versions: this.versions } = await fetchJson(this.path));
  }

  /**
   * Save `graph`, which derives from `baseRevision`. Any other saved revision is displayed, and replaced
   * only if the user confirms. Return the server's result, or null if the user declines.
   */
  async saveGraph(graph, baseRevision, { allowEmpty = false } = {}) {
    const body = { graph, expected_revision: baseRevision, allow_empty: allowEmpty };
    for (;;) {
      const result = await this.postGraph(body).catch(ignoreConflict);
      await this.fetchVersions();
      if (result) return result;
      if (this.currentGraph && !(await this.promptForAction(CONFLICT_MESSAGE, { isConflict: true }))) return null;
      body.expected_revision = this.revision;
    }
  }

  /** Let the user restore or remove a version. Return "restore", "remove", or null if nothing changed. */
  async browseVersions(confirmRestore) {
    let message = "Every version that is replaced or removed stays in this list.";
    for (;;) {
      await this.fetchVersions();
      const action = await this.promptForAction(message, { isConflict: false });
      if (!action) return null;
      if (action === "restore") {
        const { graph } = this.versions[versionSelect.selectedIndex];
        const result = confirmRestore() && (await this.saveGraph(graph, this.revision, { allowEmpty: true }));
        return result ? action : null;
      }
      const query = { expected_revision: this.revision };
      if (await sendRequest(this.path, { method: "DELETE", query }).catch(ignoreConflict)) {
        await this.fetchVersions();
        return action;
      }
      message = "Nothing was removed, because this version was saved from elsewhere in the meantime.";
    }
  }

  /** Return "replace", "restore", "remove", or "" if the dialog is dismissed. */
  async promptForAction(message, { isConflict }) {
    const isCurrent = (index) => index === 0 && Boolean(this.currentGraph);
    const showSelectedVersion = async () => {
      const index = versionSelect.selectedIndex;
      for (const button of dialog.querySelectorAll("button[value]")) button.hidden = true;
      preview.replaceChildren();
      const [scene] = await fetchJson("/page/scenes", { body: { graphs: [this.versions[index].graph] } });
      if (index !== versionSelect.selectedIndex) return;
      preview.replaceChildren(new SceneView(this.image, scene).element);
      const action = isConflict ? "replace" : isCurrent(index) ? "remove" : "restore";
      dialog.querySelector(`[value="${action}"]`).hidden = false;
    };
    getElement("history-title").textContent = isConflict ? "Replace the saved corrections?" : "Saved versions";
    getElement("history-message").textContent = message;
    getElement("history-close").textContent = isConflict ? "Keep them" : "Close";
    versionSelect.replaceChildren(...this.versions.map((version, index) => createElement("option", {}, describeVersion(version, isCurrent(index)))));
    versionSelect.disabled = isConflict;
    versionSelect.onchange = () => showSelectedVersion().catch((error) => (preview.textContent = error.message));
    await showSelectedVersion();
    return showDialog(dialog);
  }
}

/** Return one sentence for each name that a save has respelled. */
export function describeRespellings({ respelled }) {
  return Object.entries(respelled).map(([name, spelling]) => `“${name}” was saved as “${spelling}”, the spelling already in use.`);
}

function ignoreConflict(error) {
  if (error.status !== HTTP_CONFLICT) throw error;
  return null;
}

function describeVersion({ graph, savedAt }, isCurrent) {
  const parts = [
    savedAt && new Date(savedAt).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
    formatCount(graph.objects.length, "object"),
    formatCount(graph.relations.length, "relation"),
  ];
  return `${isCurrent ? "Current" : "Earlier"}: ${parts.filter(Boolean).join(", ")}`;
}
