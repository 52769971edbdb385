"""Labeled queries for ``fit_verifier.py``: what annotators stated, and hard negatives.

A candidate is true if its box has an IoU of 0.5 with an annotated one. Flickr and VRD annotate
only some of what holds, so there an unannotated candidate that the model's own graph supports
takes a fraction of that calibrated score as a model-labelled target.
"""

import gzip
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import relscene
from relscene import SceneGraph
from relscene.evaluation.claims import list_claims, read_usual_claims
from relscene.inference.postprocessing import get_box_scale
from relscene.inference.referring import features
from relscene.inference.referring.evidence import Candidates, ImageEvidence
from relscene.inference.referring.implications import (
    find_implying_objects,
    find_implying_predicates,
)
from relscene.inference.referring.verifier import Features
from relscene.structures.boxes import Floats, Mask, iou_matrix
from relscene.text.description_parser import parse_description
from relscene.text.lexicon import get_verb, load_lexicon
from relscene.training.recipe_loader import read_recipe
from relscene.training.sources import open_source

type Record = dict[str, Any]
type Triplet = tuple[str | None, str | None, str | None]

FLICKR_COUNT = 250  # the first records of the training file, which no weights are trained on
NATIVE_VRD_COUNT, GENERAL_VRD_COUNT = 220, 60
COLORS = "black blue brown gray green orange pink purple red white yellow".split()


class Sample(NamedTuple):
    """One query about one image, with a label per candidate or pair of candidates."""

    kind: str
    source: str
    image_index: int
    features: Features
    is_true: Mask
    support: Floats  # the graph's score where the annotation is silent, else 0
    is_query_true: bool
    nouns: tuple[Features | Floats, ...] = ()  # of a relation; a wildcard has its probabilities


class ImageSampler:
    """Labels the candidates of one image. ``names`` holds each true object's nouns."""

    def __init__(
        self,
        evidence: ImageEvidence,
        truth: SceneGraph,
        names: Sequence[Sequence[str]],
        source: str,
        image_index: int,
    ) -> None:
        self._evidence, self._resolver = evidence, evidence.resolver
        self._truth, self._names, self._key = truth, names, (source, image_index)
        self._boxes = truth.boxes / get_box_scale(evidence.graph)
        self._is_partial = source != "coco"

    def _match_noun(self, word: str | None) -> tuple[Candidates, Mask, Floats] | None:
        """Return the candidates, the true objects of that noun, and the IoU (candidates, true)."""
        noun = word and self._resolver.resolve_noun(word)
        if word and not noun:
            return None
        is_exact = self._resolver.has_native_objects or (noun and noun.role_embedding is not None)
        is_named = [
            not word or word in names or bool(not is_exact and find_implying_objects(word, names))
            for names in self._names
        ]
        candidates = self._evidence.get_candidates(noun or None)
        return candidates, np.array(is_named, bool), iou_matrix(candidates.boxes, self._boxes)

    def sample_noun(self, word: str) -> Iterator[Sample]:
        if matched := self._match_noun(word):
            candidates, is_named, iou = matched
            is_silent = ~(iou >= np.where(is_named, 0.25, 0.6)).any(axis=1) & self._is_partial
            yield Sample(
                *("noun", *self._key, features.compute_noun_features(self._evidence, candidates)),
                (iou[:, is_named] >= 0.5).any(axis=1),
                candidates.graph_scores * is_silent * (candidates.noun.role_embedding is None),
                is_named.any(),
            )

    def sample_modifier(
        self, kind: str, index: int, word: str, *, is_true: bool
    ) -> Iterator[Sample]:
        """Label an attribute or an action on the candidate that matches true object ``index``."""
        if not (matched := self._match_noun(self._truth.labels[index])):
            return
        candidates, _, iou = matched
        if kind == "attribute":
            term = self._resolver.resolve_attribute(word, candidates.noun)
            compute_features = features.compute_attribute_features
        else:
            term = self._resolver.resolve_predicate(word)
            compute_features = features.compute_action_features
        if term and iou[row := iou[:, index].argmax(), index] >= 0.5:
            inputs = compute_features(self._evidence, candidates, term)
            inputs = {k: np.broadcast_to(v, len(iou))[[row]] for k, v in inputs.items()}
            yield Sample(kind, *self._key, inputs, np.array([is_true]), np.zeros(1), is_true)

    def sample_relations(self, triplets: Sequence[Triplet]) -> Iterator[Sample]:
        evidence, truth, queries = self._evidence, self._truth, []
        for subject, word, target in dict.fromkeys(triplets):
            ends = self._match_noun(subject), self._match_noun(target)
            if all(ends) and (predicate := self._resolver.resolve_predicate(word)):
                queries.append(((ends[0][0].noun, predicate, ends[1][0].noun), ends))
        scores = evidence.score_relations(key for key, _ in queries)
        for key, ends in queries:
            candidates, is_named, ious = zip(*ends, strict=True)
            word, rows = key[1].word, list(range(len(truth.predicates)))
            if word and self._key[0] == "flickr":
                rows = find_implying_predicates(word, truth.predicates)
            elif word:
                rows = [row for row in rows if truth.predicates[row] == word]
            pairs = truth.pairs[rows]
            pairs = pairs[is_named[0][pairs[:, 0]] & is_named[1][pairs[:, 1]]]
            inputs = features.compute_relation_features(evidence, candidates, key[1], scores[key])
            overlaps = np.minimum(ious[0][:, None, pairs[:, 0]], ious[1][None, :, pairs[:, 1]])
            overlaps = overlaps.max(axis=2, initial=0)
            yield Sample(
                *(
                    "native_" * self._resolver.has_native_predicates + "relation",
                    *self._key,
                    inputs,
                    overlaps >= 0.5,
                ),
                inputs["graph_score"] * (overlaps < 0.25) * self._is_partial,
                len(pairs) > 0,
                tuple(
                    features.compute_noun_features(evidence, each)
                    if each.noun
                    else each.graph_scores
                    for each in candidates
                ),
            )


def list_triplets(graph: SceneGraph) -> list[Triplet]:
    labels = graph.labels
    return list(dict.fromkeys((labels[s], p, labels[o]) for s, p, o, _ in graph.relations))


def convert_record(record: Record) -> SceneGraph:
    objects, relations = record["objects"], record["relations"]
    return SceneGraph(
        [each["label"] for each in objects],
        [each["box"] for each in objects],
        [[each["subject"], each["object"]] for each in relations],
        [each["predicate"] for each in relations],
    )


def is_mentioned(word: str, captions: Sequence[str]) -> bool:
    """Whether a caption has the stem of the first word of ``word``."""
    return word.split()[0].removesuffix("ing")[:4] in " ".join(captions).lower()


def sample_flickr(model: relscene.Model, data: Path) -> Iterator[Sample]:
    """Captioned facts, against absent nouns, wrong colors, wrong verbs and swapped roles."""
    with gzip.open(data / "flickr/train.jsonl.gz") as file:
        records = list(map(json.loads, file))
    lexicon, graphs = load_lexicon(), list(map(convert_record, records))
    verbs_by_object, objects_by_verb, verbs_by_subject = (defaultdict(list) for _ in range(3))
    for subject, predicate, target in (each for graph in graphs for each in list_triplets(graph)):
        if get_verb(predicate) and lexicon.predicates.find_name(predicate):
            verbs_by_object[target].append(predicate)
            objects_by_verb[subject, predicate].append(target)
            verbs_by_subject[subject] += [get_verb(predicate)] * (predicate != "wearing")
    records = records[:FLICKR_COUNT]
    entities = [
        [[parse_description(x).entities[0] for x in node["phrases"]] for node in record["objects"]]
        for record in records
    ]
    all_entities = [each for image in entities for node in image for each in node if each.name]
    all_attributes = [x for each in all_entities for x in each.attributes if x not in COLORS]
    for image_index, (record, graph) in enumerate(zip(records, graphs, strict=False)):
        rng = random.Random(image_index)
        nodes, captions = entities[image_index], record["captions"]
        names = [
            sorted({label, *(each.name for each in node if each.name)})
            for label, node in zip(graph.labels, nodes, strict=True)
        ]
        evidence = model.collect_evidence(data / "flickr" / record["image"])
        sampler = ImageSampler(evidence, graph, names, "flickr", image_index)
        nouns = sorted({name for node in names for name in node})
        absent = [x.name for x in rng.sample(all_entities, 8) if not is_mentioned(x.name, captions)]
        for word in rng.sample(nouns, min(len(nouns), 8)) + absent[:5]:
            yield from sampler.sample_noun(word)
        for index, node in enumerate(nodes):
            attributes = sorted({word for each in node for word in each.attributes})
            verbs = {get_verb(p) for s, p, _, _ in graph.relations if s == index} - {"", "wearing"}
            verbs = sorted(
                verb
                for verb in verbs
                if lexicon.predicates.find_name(verb) or verb in verbs_by_subject["person"]
            )
            for word in attributes:
                yield from sampler.sample_modifier("attribute", index, word, is_true=True)
                if (
                    wrong := rng.choice(COLORS if word in COLORS else all_attributes)
                ) not in attributes:
                    yield from sampler.sample_modifier("attribute", index, wrong, is_true=False)
            if set(attributes) & set(COLORS):  # a color of another object of this image
                colors = {x for each in nodes for entity in each for x in entity.attributes}
                for wrong in sorted(colors.intersection(COLORS).difference(attributes))[:1]:
                    yield from sampler.sample_modifier("attribute", index, wrong, is_true=False)
            for verb in verbs:
                yield from sampler.sample_modifier("action", index, verb, is_true=True)
                for wrong in rng.choices(verbs_by_subject[graph.labels[index]] or [verb], k=2):
                    if wrong not in verbs and not is_mentioned(wrong, captions):
                        yield from sampler.sample_modifier("action", index, wrong, is_true=False)
        # A predicate outside the lexicon costs a pass of its own, so few are kept.
        stated = [
            each
            for each in list_triplets(graph)
            if lexicon.predicates.find_name(each[1]) or rng.random() < 0.2
        ]
        triplets = stated[:]
        for subject, predicate, target in stated:
            if not is_mentioned(
                wrong := rng.choice(verbs_by_object[target] or [predicate]), captions
            ):
                triplets.append((subject, wrong, target))
            other = rng.choice(objects_by_verb[subject, predicate] or [target])
            if rng.random() < 0.3 and not is_mentioned(other, captions):
                triplets.append((subject, predicate, other))
            if rng.random() < 0.3:
                triplets.append((target, predicate, subject))
        triplets += [(subject, predicate, None) for subject, predicate, _ in stated[:1]]
        yield from sampler.sample_relations(triplets)


def sample_coco(model: relscene.Model, data: Path) -> Iterator[Sample]:
    """Claims about actions. Their false ones are true negatives."""
    usual_claims = read_usual_claims(data / "actions/instances_vcoco_train.json")
    for index, graph in enumerate(relscene.read_graphs(data / "coco/actions_train.jsonl")):
        rng = random.Random(index)
        evidence = model.collect_evidence(data / "coco" / graph.image)
        sampler = ImageSampler(evidence, graph, [[x] for x in graph.labels], "coco", index)
        claims = list(list_claims(graph, usual_claims))
        claims += [each for each in rng.sample(usual_claims, 2) if each[2] not in graph.labels]
        for word in sorted({name for claim in claims for name in claim[::2]}):
            yield from sampler.sample_noun(word)
        for sample, claim in zip(sampler.sample_relations(claims), claims, strict=True):
            yield sample._replace(source="coco" if claim[2] in graph.labels else "absent")


def sample_vrd(
    checkpoint: str, model: relscene.Model, data: Path, threads: int | None
) -> Iterator[Sample]:
    """Prepositions, in VRD's own names and in the built-in ones, against those of other images."""
    source = read_recipe("ssas").validation.model_copy(update={"only": "vrd/photos_train.txt"})
    dataset = open_source(source, data)
    names = {
        "object_names": dataset.vocabulary.objects,
        "predicate_names": dataset.vocabulary.predicates,
    }
    native_model = relscene.load(checkpoint, threads=threads, **names)
    graphs = [graph for graph in dataset.graphs if graph.predicates]
    all_triplets = [each for graph in graphs for each in list_triplets(graph)]
    for index, graph in enumerate(graphs[: NATIVE_VRD_COUNT + GENERAL_VRD_COUNT]):
        rng = random.Random(index)
        is_native = index < NATIVE_VRD_COUNT
        evidence = (native_model if is_native else model).collect_evidence(dataset.photo(graph))
        source_name = "native" if is_native else "vrd"
        sampler = ImageSampler(evidence, graph, [[x] for x in graph.labels], source_name, index)
        stated, absent = list_triplets(graph), rng.sample(all_triplets, 2)
        if is_native:
            for word in sorted({name for each in stated + absent for name in each[::2]}):
                yield from sampler.sample_noun(word)
        else:
            stated = [each for each in stated if load_lexicon().predicates.find_name(each[1])]
            absent = []
        swapped = [each[::-1] for each in stated[:2]]
        yield from sampler.sample_relations(
            [*stated, *absent, *swapped, *((s, None, o) for s, _, o in stated[:4])]
        )


def collect_samples(checkpoint: str, data: Path, threads: int | None) -> list[Sample]:
    """Run the model on training images, and return all samples."""
    model = relscene.load(checkpoint, threads=threads)
    return [
        *sample_coco(model, data),
        *sample_vrd(checkpoint, model, data, threads),
        *sample_flickr(model, data),
    ]
