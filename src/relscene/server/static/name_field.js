// Text inputs for labels, attributes and predicates, with ranked suggestions and consistent spelling.
import { createElement } from "/viewer/dom.js";

const MAX_SUGGESTIONS = 20;
const MAX_NAME_LENGTH = 200;

/** Data set readers merge names that have the same folded form. */
const foldName = (name) => name.normalize("NFKC").toLowerCase().trim().replace(/\s+/g, " ").replace(/\.$/, "");

/** Return the names that contain `text`: an exact match, then prefixes, word prefixes and other substrings. */
function rankSuggestions(names, text) {
  const query = foldName(text);
  const tests = [(key) => key === query, (key) => key.startsWith(query), (key) => key.includes(` ${query}`), (key) => key.includes(query)];
  const keys = names.map(foldName);
  return [...new Set(tests.flatMap((test) => names.filter((_, index) => test(keys[index]))))].slice(0, MAX_SUGGESTIONS);
}

/** Creates the inputs for one kind of name. They share a datalist that holds only the best suggestions. */
export class NameFieldFactory {
  /** If `isList` is true, an input holds any number of comma-separated names. Otherwise it holds exactly one. */
  constructor(kind, idPrefix, vocabularyNames, onRespell, { isList = false } = {}) {
    Object.assign(this, { kind, idPrefix, vocabularyNames, onRespell, isList });
    this.datalist = createElement("datalist", { id: `${idPrefix}${kind}-suggestions` });
  }

  /** `onInput` receives the array of names after every edit. */
  createInput(rowIndex, names, ariaLabel, onInput) {
    const input = createElement("input", {
      id: `${this.idPrefix}${this.kind}-${rowIndex}`, value: names.join(", "), list: this.datalist.id, placeholder: this.kind,
      "aria-label": ariaLabel, autocomplete: "off", autocapitalize: "off",
      ...(!this.isList && { required: true, pattern: ".*\\S.*", maxlength: MAX_NAME_LENGTH }),
      onfocus: () => this.updateSuggestions(input),
      oninput: () => {
        this.updateSuggestions(input);
        onInput(this.parseNames(input), input);
      },
      onchange: () => this.unifySpelling(input) && onInput(this.parseNames(input), input),
    });
    return input;
  }

  parseNames({ value }) {
    return [...new Set((this.isList ? value.split(",") : [value]).map((name) => name.trim()).filter(Boolean))];
  }

  /** Return the names in the other inputs of this kind, then those of the model. */
  getKnownNames(input) {
    const otherInputs = [...document.querySelectorAll(`[list="${this.datalist.id}"]`)].filter((other) => other !== input);
    return [...otherInputs.flatMap((other) => this.parseNames(other)), ...this.vocabularyNames];
  }

  updateSuggestions(input) {
    const prefix = this.isList ? input.value.match(/^(.*,\s*)?/)[0] : "";
    const suggestions = rankSuggestions(this.getKnownNames(input), input.value.slice(prefix.length));
    this.datalist.replaceChildren(...suggestions.map((name) => createElement("option", { value: prefix + name })));
  }

  /** Replace a variant such as "Person" with the known "person". Return whether the input changed. */
  unifySpelling(input) {
    const names = this.parseNames(input);
    const knownNames = [...this.getKnownNames(input), ...names];
    const spellings = names.map((name) => knownNames.find((knownName) => foldName(knownName) === foldName(name)));
    const changedIndex = names.findIndex((name, index) => name !== spellings[index]);
    if (changedIndex < 0) return false;
    input.value = [...new Set(spellings)].join(", ");
    this.onRespell(names[changedIndex], spellings[changedIndex]);
    return true;
  }
}
