// The search section. Clicking a hit opens its image with the match highlighted.
import { createButton, createElement, formatCount, getElement } from "/viewer/dom.js";
import { ImageView } from "/viewer/image_view.js";
import { fetchJson, sendRequest } from "./api_client.js";
import { createQuerySummary } from "./query_results.js";
import { enqueueTask } from "./task_queue.js";

const MAX_HITS = 24;
const [searchForm, queryInput, statusMessage, hitGrid] = ["search-form", "search-query", "search-status", "hits"].map(getElement);

export function initializeSearch({ canSearch, palette }, openFile) {
  if (!canSearch) {
    searchForm.hidden = true;
    statusMessage.textContent = "Searching is disabled. Index your photos with “relscene search photos.db --add DIRECTORY”, "
      + "and start the server with “--index photos.db”.";
  }
  searchForm.addEventListener("submit", (event) => {
    event.preventDefault();
    const query = queryInput.value;
    enqueueTask("Searching…", async () => {
      statusMessage.textContent = "";
      hitGrid.replaceChildren();
      const response = await fetchJson("/api/search", { query: { query, top: MAX_HITS, report: true } });
      const hits = response.results;
      const count = hits.length < MAX_HITS ? formatCount(hits.length, "photo") : `The best ${MAX_HITS} photos`;
      const summaries = { found: `${count} for “${query}”.`, not_found: `Not there: no photo matches “${query}”.` };
      statusMessage.replaceChildren(createQuerySummary(response, summaries));
      const cards = hits.map((hit) => createHitCard(hit, (file) => openFile(file, { hit, query, report: response.report })));
      hitGrid.replaceChildren(...cards);
      loadThumbnails(hits, cards, palette);
    });
  });
}

function createHitCard(hit, openFile) {
  const fileName = hit.image?.split(/[\\/]/).pop() ?? "No photo";
  const openHit = async () => {
    const response = await sendRequest(`/api/photos/${hit.photo}`);
    await openFile(new File([await response.blob()], fileName));
  };
  const score = createElement("span", { class: "score" }, hit.score.toFixed(2));
  const content = [
    createElement("span", { class: "thumbnail hint" }, !hit.photo && "Missing, or outside the directories of --photos"),
    createElement("span", { class: "caption" }, createElement("b", {}, fileName), " ", score),
    ...hit.statements.map((triplet) => createElement("span", { class: "hint" }, triplet)),
  ];
  return createButton(content, () => enqueueTask("Opening the photo…", openHit), { class: "hit card", disabled: !hit.photo });
}

/** Load sequentially, so as not to fill the server's queue. Stop when a new search replaces the cards. */
async function loadThumbnails(hits, cards, palette) {
  for (const [index, hit] of hits.entries()) {
    if (!cards[index].isConnected) return;
    if (!hit.photo) continue;
    const container = cards[index].firstElementChild;
    try {
      const { url, width, height } = await fetchJson(`/page/thumbnails/${hit.photo}`);
      const imageView = new ImageView({ url, width: hit.width ?? width, height: hit.height ?? height });
      container.replaceChildren(imageView.element);
      const objects = hit.object_indices.map((objectIndex) => hit.objects[objectIndex]);
      imageView.setObjects(objects.map(({ label, box }, objectIndex) => ({ name: label, box, color: palette[objectIndex % palette.length] })));
    } catch (error) {
      container.textContent = error.message;
    }
  }
}
