"""Answers queries with an open-vocabulary model, by verifying each term of a description."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import batched

import numpy as np

from relscene.inference.calibrated_filter import get_category
from relscene.inference.input_image import InputImage
from relscene.inference.postprocessing import PostProcessConfig
from relscene.inference.referring import IMAGE_CACHE_SIZE, features
from relscene.inference.referring.assignment import (
    EntityEvidence,
    Evidence,
    assign_entities,
    list_required_entities,
)
from relscene.inference.referring.evidence import Candidates, ImageEvidence, RelationKey
from relscene.inference.referring.geometry import score_spatial_predicate
from relscene.inference.referring.implications import find_verb_phrases
from relscene.inference.referring.resolved_query import ResolvedQuery, resolve_query
from relscene.inference.referring.terms import Attribute, Predicate, TermResolver
from relscene.inference.referring.verifier import Verifier
from relscene.structures.boxes import Floats, Ints
from relscene.structures.description import Constraint, Description, QueryResults
from relscene.structures.matches import Box, Match, scale_box
from relscene.structures.vocabulary import normalize_name
from relscene.text.lexicon import load_lexicon

_QUERIES_PER_BATCH = 64  # bounds the memory of the relation scores


class DescriptionReferrer:
    """A match's score is the probability that the whole description holds for its boxes."""

    def __init__(
        self,
        resolver: TermResolver,
        verifier: Verifier,
        collect_evidence: Callable[[InputImage], ImageEvidence],
    ) -> None:
        self._resolver, self._verifier = resolver, verifier
        self.vocabulary = resolver.graph_space.postprocessor.vocabulary
        self.default_threshold = verifier.threshold
        self._get_evidence = lru_cache(IMAGE_CACHE_SIZE)(collect_evidence)

    def find_matches(
        self, image: InputImage, descriptions: Sequence[Description], config: PostProcessConfig
    ) -> list[QueryResults[Match]]:
        """Return the matches of each description, best first.

        A description with a word that cannot be judged gets none. The best guess of threshold 0
        disregards such a word if it is only a modifier.
        """
        queries = [resolve_query(self._resolver, each) for each in descriptions]
        results = [QueryResults[Match]([], query.report) for query in queries]
        rows = [
            row
            for row, query in enumerate(queries)
            if query.is_answerable and not (config.threshold and query.report.unknown_words)
        ]
        if rows and not image.is_blank:
            evidence = self._get_evidence(image)
            for batch in batched(rows, _QUERIES_PER_BATCH, strict=False):
                keys = (key for row in batch for key in queries[row].relations)
                scorer = DescriptionScorer(evidence, self._verifier, evidence.score_relations(keys))
                for row in batch:
                    results[row] += scorer.find_matches(queries[row], config)
        return results


class DescriptionScorer:
    """Applies a verifier to the evidence of one image."""

    def __init__(
        self,
        evidence: ImageEvidence,
        verifier: Verifier,
        relation_scores: Mapping[RelationKey, Floats],
    ) -> None:
        self._evidence, self._relation_scores = evidence, relation_scores
        self._classifiers, self._min_stated_score = verifier.classifiers, verifier.threshold

    def find_matches(self, query: ResolvedQuery, config: PostProcessConfig) -> list[Match]:
        """Return one match per distinct object or pair of objects."""
        candidates = list(map(self._evidence.get_candidates, query.nouns))
        entities = [self._score_entity(query, index, each) for index, each in enumerate(candidates)]
        constraints = [c for c in query.description.constraints if c.object is not None]
        relations = [
            self._score_relation(key, entities[c.subject], entities[c.object or 0])
            for key, c in zip(query.relations, constraints, strict=True)
        ]
        assignments = assign_entities(
            query.description, entities, relations, self._min_stated_score
        )
        shown = _select_shown_constraint(query.description)
        ends = [] if shown is None else [i for i in (shown.subject, shown.object) if i is not None]
        matches: dict[tuple[int, ...], Match] = {}
        for indices, score in zip(*assignments, strict=True):
            if score < config.threshold or len(matches) == config.top:
                break
            if (key := tuple(indices[ends])) not in matches:
                matches[key] = self._build_match(query, shown, candidates, indices, float(score))
        return list(matches.values())

    def _score_entity(
        self, query: ResolvedQuery, index: int, candidates: Candidates
    ) -> EntityEvidence:
        probabilities, is_stated = candidates.graph_scores, candidates.graph_indices >= 0
        if noun := candidates.noun:
            inputs = features.compute_noun_features(self._evidence, candidates)
            probabilities = self._classifiers["noun"].predict_probabilities(inputs)
        is_exact = np.ones_like(is_stated)
        if noun and noun.role_embedding is not None:  # a graph's "man" does not state "surfer"
            is_exact = np.array([normalize_name(x) == noun.word for x in candidates.labels])
        terms = [Evidence(np.ones(len(is_exact)), is_exact)]
        for modifier, is_negated in query.modifiers[index]:
            if isinstance(modifier, Attribute):
                term = self._score_attribute(candidates, modifier)
            else:
                term = self._score_action(candidates, modifier)
            terms.append(term.negate() if is_negated else term)
        categories = [noun.category if noun else get_category(x) for x in candidates.labels]
        kinds = [
            category if category == "person" else label
            for category, label in zip(categories, candidates.labels, strict=True)
        ]
        if noun is None and any(
            isinstance(each, Attribute) and each.category != "person"
            for each, _ in query.modifiers[index]
        ):  # "something black" is never a person or a part of one
            is_allowed = ~np.isin(categories, ["person", "body"])
            terms.append(Evidence(is_allowed.astype(float), is_allowed))
        return EntityEvidence(
            candidates.boxes,
            kinds,
            Evidence(probabilities, is_stated),
            reduce(Evidence.conjoin, terms),
        )

    def _score_attribute(self, candidates: Candidates, attribute: Attribute) -> Evidence:
        inputs = features.compute_attribute_features(self._evidence, candidates, attribute)
        lexicon = load_lexicon().attributes
        is_stated = [
            any(attribute.word in lexicon.list_forms(name) for name in names)
            for names in self._evidence.graph.attributes
        ]
        return Evidence(
            self._classifiers["attribute"].predict_probabilities(inputs),
            np.array([*is_stated, False])[candidates.graph_indices],
        )

    def _score_action(self, candidates: Candidates, predicate: Predicate) -> Evidence:
        inputs = features.compute_action_features(self._evidence, candidates, predicate)
        graph, word = self._evidence.graph, predicate.word or ""
        is_stated = np.array([*(bool(find_verb_phrases(word, x)) for x in graph.attributes), False])
        is_stated[graph.pairs[find_verb_phrases(word, graph.predicates), 0]] = True
        probabilities = self._classifiers["action"].predict_probabilities(inputs)
        return Evidence(probabilities, is_stated[candidates.graph_indices])

    def _score_relation(
        self, key: RelationKey, subject: EntityEvidence, target: EntityEvidence
    ) -> Evidence:
        evidence, predicate = self._evidence, key[1]
        ends = [evidence.get_candidates(noun) for noun in key[::2]]
        inputs = features.compute_relation_features(
            evidence, ends, predicate, self._relation_scores[key]
        )
        nouns = subject.noun.probabilities, target.noun.probabilities
        name = load_lexicon().predicates.find_name(predicate.word or "")
        spatial_scores = score_spatial_predicate(name, subject.boxes[:, None], target.boxes[None])
        # A data set's own predicates follow its annotators' habits instead of the rule.
        is_native = evidence.resolver.has_native_predicates
        if spatial_scores is None or is_native:
            classifier = self._classifiers["native_relation" if is_native else "relation"]
            inputs = features.add_noun_probabilities(inputs, *nouns)
            probabilities = classifier.predict_probabilities(inputs)
        else:
            probabilities = spatial_scores * np.outer(*nouns)
        return Evidence(probabilities, inputs["graph_score"] > 0)

    def _build_match(
        self,
        query: ResolvedQuery,
        shown: Constraint | None,
        candidates: Sequence[Candidates],
        indices: Ints,
        score: float,
    ) -> Match:
        graph, score = self._evidence.graph, round(score, 5)
        if shown is None:  # "no dogs" describes the whole image
            return Match(
                "image", None, None, scale_box(np.array([0.0, 0, 1, 1]), graph), None, score
            )

        def describe_entity(index: int) -> tuple[str, Box, tuple[str, ...]]:
            each, row = candidates[index], indices[index]
            attributes = [
                modifier.word
                for modifier, is_negated in query.modifiers[index]
                if isinstance(modifier, Attribute) and not is_negated
            ]
            if query.asks_for_color and not index:
                attributes += self._find_color(each, row)
            return each.labels[row], scale_box(each.boxes[row], graph), tuple(attributes)

        subject, subject_box, subject_attributes = describe_entity(shown.subject)
        target, object_box, object_attributes = (
            (None, None, ()) if shown.object is None else describe_entity(shown.object)
        )
        predicate = shown.predicate
        if shown.object is not None and predicate is None:
            cell = indices[shown.subject], indices[shown.object]
            predicate = self._find_predicate(
                candidates[shown.subject], candidates[shown.object], cell
            )
        return Match(
            *(subject, predicate, target, subject_box, object_box, score),
            subject_attributes=subject_attributes,
            object_attributes=object_attributes,
        )

    def _find_color(self, candidates: Candidates, row: int) -> list[str]:
        """Return the likeliest color, unless the object is a person or a part of one."""
        resolver = self._evidence.resolver
        noun = candidates.noun or resolver.resolve_noun(candidates.labels[row])
        words = [
            name for name, x in load_lexicon().attributes.entries.items() if x.category == "color"
        ]
        colors = [
            resolver.resolve_attribute(x, noun)
            for x in words
            if x in resolver.names.attribute_names
        ]
        scores = {
            color.word: sum(each[row] for each in self._score_attribute(candidates, color))
            for color in filter(None, colors)
        }
        return sorted(scores, key=scores.__getitem__)[-1:]

    def _find_predicate(
        self, subject: Candidates, target: Candidates, cell: tuple[int, int]
    ) -> str:
        """Return the graph's predicate between two candidates, else the likeliest one."""
        evidence = self._evidence
        pair = subject.graph_indices[cell[0]], target.graph_indices[cell[1]]
        for relation in evidence.graph.relations:
            if (relation.subject, relation.object) == pair:
                return relation.predicate
        wildcard = evidence.resolver.wildcard
        scores = self._relation_scores[subject.noun, wildcard, target.noun][0][cell]
        return evidence.resolver.names.predicate_names[int(scores[wildcard.indices].argmax())]


def _select_shown_constraint(description: Description) -> Constraint | None:
    """Return what a match shows of the first required entity: a relation, an action or only it."""
    if not (required := list_required_entities(description)):
        return None
    constraints = [
        c
        for c in description.constraints
        if required[0] in (c.subject, c.object)
        and not c.is_negated
        and {c.subject, c.object} <= {*required, None}
    ]
    shown = min(
        constraints, key=lambda c: c.object is None, default=Constraint(required[0], None, None)
    )
    if shown.predicate in ("has", "wearing") and shown.object == 0 and description.entities[0].name:
        return Constraint(0, "of", shown.subject)  # "the dog's tail" refers to the tail
    return shown
