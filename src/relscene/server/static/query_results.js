// Converts the results of Find and Search to what the page displays.
import { createElement } from "/viewer/dom.js";

const quoteWords = (words) => words.map((word) => `“${word}”`).join(", ");

/** Describe a query's outcome and its report. `summaries` has a sentence for `found` and for `not_found`. */
export function createQuerySummary({ status, report }, summaries) {
  const { interpretation, substitutions, unknown_words, ignored_words } = report;
  const warning = `Cannot judge ${quoteWords(unknown_words)}`;
  const details = [
    ["Read as", interpretation],
    ...Object.entries(substitutions).map(([word, names]) => [`“${word}” as`, names.join(", ")]),
    ["Cannot judge", status === "found" && quoteWords(unknown_words), "warning"],
    ["Ignored", quoteWords(ignored_words), "warning"],
  ];
  return createElement(
    "div",
    { class: "query-summary", "data-status": status },
    createElement("b", {}, summaries[status] ?? `${warning}, so it may or may not be there. Try another word.`),
    createElement("dl", {}, details.filter(([, text]) => text).map(
      ([title, text, className]) => createElement("div", { class: className }, createElement("dt", {}, title), " ", createElement("dd", {}, text)),
    )),
  );
}

/**
 * An object that occurs in several matches becomes one node. A match without an object gives its
 * score to the subject, and its action as an attribute. `phrases` maps predicates to display text.
 */
export function convertMatchesToGraph(matches, { width, height }, phrases) {
  const [objects, relations] = [[], []];
  const hasPairs = matches.some(({ object }) => object !== null); // all objects have a score, or none
  const findOrAddObject = (label, box, attributes, score) => {
    const index = objects.findIndex((other) => other.label === label && `${other.box}` === `${box}`);
    return index < 0 ? objects.push({ label, box, attributes, score }) - 1 : index;
  };
  for (const { subject, subject_box, subject_attributes, predicate, object, object_box, object_attributes, score } of matches) {
    if (object === null) {
      const actions = predicate ? [Object.hasOwn(phrases, predicate) ? phrases[predicate] : predicate] : [];
      findOrAddObject(subject, subject_box, [...subject_attributes, ...actions], hasPairs ? null : score);
    } else {
      const subjectIndex = findOrAddObject(subject, subject_box, subject_attributes);
      relations.push({ subject: subjectIndex, predicate, object: findOrAddObject(object, object_box, object_attributes), score });
    }
  }
  return { width, height, objects, relations };
}

/** Scale a hit's graph to the image, whose size may differ from the indexed one. */
export function convertHitToGraph(hit, { width, height }) {
  const scales = [width / (hit.width ?? width), height / (hit.height ?? height)];
  const objects = hit.objects.map((object) => ({ ...object, box: object.box.map((value, index) => value * scales[index % 2]) }));
  return { width, height, objects, relations: hit.relations };
}
