// The user's own object, predicate and attribute names, and the dialog that edits them.
import { formatCount, getElement, showDialog } from "/viewer/dom.js";
import { fetchJson } from "./api_client.js";

export const EMPTY_VOCABULARY = { objects: [], attributes: [], predicates: {} };
const MAX_ENCODED_LENGTH = 50_000; // the lists are sent in the URL, and the server accepts 64 kB of headers
const [dialog, form, errorMessage] = ["names-dialog", "names-form", "names-error"].map(getElement);

export class NameLists {
  /** The non-empty lists, by API parameter such as `object_names`. */
  lists = {};

  /** The lists' text is posted to `path`, which returns the parsed lists. */
  constructor(openButton, path, onChange, { isSentInUrl = true } = {}) {
    Object.assign(this, { openButton, path, onChange, isSentInUrl });
    openButton.addEventListener("click", () => this.openDialog());
  }

  async handleSubmit(event) {
    const action = event.submitter.value;
    if (!action) return;
    event.preventDefault();
    try {
      await this.applyLists(action === "reset" ? [] : [...new FormData(form)]);
      dialog.close();
      this.onChange();
    } catch (error) {
      errorMessage.textContent = error.message;
    }
  }

  openDialog() {
    form.onsubmit = (event) => this.handleSubmit(event); // all instances share the dialog
    for (const input of form.querySelectorAll("textarea")) input.value = formatNameList(this.lists[input.name] ?? []);
    errorMessage.textContent = "";
    showDialog(dialog);
  }

  /** `entries` are [parameter, text] pairs. The server parses them, so the syntax is that of the API. */
  async applyLists(entries) {
    const lists = await fetchJson(this.path, { body: Object.fromEntries(entries.filter(([, text]) => text.trim())) });
    if (this.isSentInUrl && `${new URLSearchParams(encodeLists(lists))}`.length > MAX_ENCODED_LENGTH) {
      throw new Error("The lists are too long for a request. Pass them to “relscene serve” as files, with --object-names and the like.");
    }
    this.setLists(lists);
  }

  setLists(lists) {
    this.lists = lists;
    const counts = Object.entries(lists).map(([key, names]) => formatCount(names.length, key.replace("_names", "")));
    this.openButton.textContent = counts.length ? `Your names: ${counts.join(", ")}` : "Use your own names";
  }

  /** Return the request parameters for a model. A closed vocabulary has no attributes. */
  selectModel({ is_open_vocabulary }) {
    this.openButton.hidden = false;
    const { attribute_names, ...otherLists } = this.lists;
    return encodeLists(is_open_vocabulary ? this.lists : otherLists);
  }
}

/** Return a model's vocabulary with the names of the given lists first, for the editor's suggestions. */
export function extendVocabulary({ objects, attributes, predicates }, { object_names = [], predicate_names = [], attribute_names = [] }) {
  const phrases = Object.values(predicates);
  const newPredicates = predicate_names.filter((name) => !phrases.includes(name)).map((name) => [name, name]);
  return {
    objects: [...object_names, ...objects],
    attributes: [...attribute_names, ...attributes],
    predicates: { ...Object.fromEntries(newPredicates), ...predicates },
  };
}

const encodeLists = (lists) => Object.fromEntries(Object.entries(lists).map(([key, names]) => [key, JSON.stringify(names)]));

/** Use JSON if a name has a character that the comma-separated syntax would interpret. */
const formatNameList = (names) => (names.some((name) => /[,，;]|^[[{#"']/.test(name)) ? JSON.stringify(names) : names.join(", "));
