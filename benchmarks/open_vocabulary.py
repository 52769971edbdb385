"""Measure an open-vocabulary model's default output on the validation images.

    python benchmarks/open_vocabulary.py DATA [--model NAME] [--measures flickr verbs coco names]

A box matches at IoU 0.5. An action is a predicate whose first word ends in "ing", other than
"wearing"; actions are compared by that word.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import relscene
from relscene import Model, SceneGraph
from relscene.structures.boxes import area, iou_matrix
from relscene.structures.vocabulary import get_predicate_phrase
from relscene.text.lexicon import get_verb

type Record = dict[str, Any]

COLORS = set("black blue brown gray green orange pink purple red white yellow".split())
# COCO's classes in other words. Classes without a common second name keep theirs.
COCO_WORDS = dict(
    pair.split("=")
    for pair in """person=human being,bicycle=pushbike,car=motorcar,motorcycle=motorbike,
airplane=airliner,bus=omnibus,train=railway train,truck=lorry,boat=vessel,traffic light=stoplight,
bench=park bench,cat=kitty,dog=hound,horse=steed,cow=cattle,backpack=rucksack,umbrella=brolly,
handbag=pocketbook,tie=necktie,suitcase=valise,frisbee=flying disc,skis=pair of skis,
sports ball=ball,
baseball bat=wooden bat,baseball glove=catcher's mitt,skateboard=skate deck,surfboard=surfing board,
tennis racket=racquet,bottle=flask,wine glass=goblet,cup=beaker,knife=blade,bowl=basin,
sandwich=sub roll,hot dog=frankfurter,pizza=pizza pie,donut=doughnut,cake=gateau,chair=seat,
couch=settee,potted plant=pot plant,bed=bedstead,dining table=dinner table,toilet=lavatory,
tv=telly,laptop=portable computer,remote=tv controller,cell phone=smartphone,
refrigerator=icebox,book=paperback,clock=timepiece,vase=urn,scissors=shears,
teddy bear=plush toy""".replace("\n", "").split(",")
)


def get_action(predicate: str) -> str:
    return "" if (verb := get_verb(get_predicate_phrase(predicate))) == "wearing" else verb


def read_records(path: Path) -> list[Record]:
    records = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    return [record | {"image": path.parent / record["image"]} for record in records]


def match_boxes(record: Record, graph: SceneGraph) -> np.ndarray:
    """Return which predicted boxes (columns) match each true box (rows)."""
    boxes = np.reshape([node["box"] for node in record["objects"]], (-1, 4)).astype(float)
    return iou_matrix(boxes, graph.boxes) >= 0.5


def summarize(outcomes: dict[str, list[Any]]) -> dict[str, str]:
    return {name: f"{100 * np.mean(x):.1f}% of {len(x)}" for name, x in outcomes.items()}


def score_flickr(records: Sequence[Record], graphs: Iterable[SceneGraph]) -> dict[str, str]:
    """Main action, objects named and colors."""
    outcomes = defaultdict(list)
    for record, graph in zip(records, graphs, strict=True):
        matches = match_boxes(record, graph)
        if actions := [each for each in record["relations"] if get_action(each["predicate"])]:
            outcomes["main action"].append(
                any(
                    get_action(predicate) == get_action(action["predicate"])
                    and matches[action["subject"], subject]
                    and matches[action["object"], target]
                    for action in actions
                    for subject, predicate, target, _ in graph.relations
                )
            )
        for node, row in zip(record["objects"], matches, strict=True):
            indices = np.flatnonzero(row)
            outcomes["objects named"].append(any(graph.labels[i] in node["names"] for i in indices))
            if colors := COLORS.intersection(node.get("attributes", ())):
                outcomes["colors"].append(
                    any(colors & set(graph.attributes[i][:3]) for i in indices)
                )
    return summarize(outcomes)


def measure_verbs(model: Model, records: Sequence[Record]) -> dict[str, str]:
    """With true boxes and labels, whether a pair's best verb is one of its true ones."""
    outcomes = defaultdict(list)
    for record, other in zip(records, [*records[1:], records[0]], strict=True):
        verbs = defaultdict(set)
        for each in record["relations"]:
            if verb := get_action(each["predicate"]):
                verbs[each["subject"], each["object"]].add(verb)
        boxes = np.array([node["box"] for node in record["objects"]], float)
        labels = [node["label"] for node in record["objects"]]
        for name, shown in (("verb accuracy", record), ("with another image", other)) * bool(verbs):
            scale = [shown["width"] / record["width"], shown["height"] / record["height"]] * 2
            options = {"top": 10**6, "threshold": 0, "predicates_per_pair": 40}
            graph = model.predict(shown["image"], boxes=boxes * scale, labels=labels, **options)
            best: dict[tuple[int, int], str] = {}
            for subject, predicate, target, _ in graph.relations:
                if verb := get_action(predicate):
                    best.setdefault((subject, target), verb)
            outcomes[name] += [best.get(pair) in expected for pair, expected in verbs.items()]
    return summarize(outcomes)


def measure_coco(model: Model, records: Sequence[Record]) -> dict[str, str]:
    """Mean recall over classes, and precision, on objects of 32 x 32 pixels or more."""
    from relscene.models.coco import COCO_CLASSES

    words = {name: COCO_WORDS.get(name, name) for name in COCO_CLASSES.values()}
    graphs = model.predict_many([each["image"] for each in records], object_names=words.values())
    recalls, outcomes = defaultdict(list), defaultdict(list)
    for record, graph in zip(records, graphs, strict=True):
        labels = [words[node["label"]] for node in record["objects"]]
        matches = match_boxes(record, graph) & np.equal.outer(labels, np.array(graph.labels, str))
        for label, node, row in zip(labels, record["objects"], matches, strict=True):
            if area(np.array(node["box"], float)) >= 32**2:
                recalls[label].append(row.any())
        outcomes["precision"] += matches.any(axis=0)[area(graph.boxes) >= 32**2].tolist()
    outcomes["mean recall"] = [np.mean(each) for each in recalls.values()]
    return summarize(outcomes)


def measure_names(model: Model, records: Sequence[Record], words: Sequence[str]) -> dict[str, str]:
    """Recall of some object names and verbs in the default output, when they are asked for."""
    verbs = [word for word in words if get_action(word)]
    nouns = [word for word in words if word not in verbs]
    records = [
        record
        for record in records
        if any(node["label"] in nouns for node in record["objects"])
        or any(get_action(each["predicate"]) in verbs for each in record["relations"])
    ]
    graphs = model.predict_many(
        [record["image"] for record in records],
        object_names=[*model.vocabulary.objects, *nouns],
        predicate_names=[*model.vocabulary.predicates, *verbs],
    )
    outcomes = defaultdict(list)
    for record, graph in zip(records, graphs, strict=True):
        matches = match_boxes(record, graph)
        for node, row in zip(record["objects"], matches, strict=True):
            if node["label"] in nouns:
                outcomes["objects"].append(node["label"] in np.array(graph.labels, str)[row])
        for each in record["relations"]:
            if (verb := get_action(each["predicate"])) in verbs:
                is_found = (
                    get_action(p) == verb
                    and matches[each["subject"], s] & matches[each["object"], o]
                    for s, p, o, _ in graph.relations
                )
                outcomes["verbs"].append(any(is_found))
    return summarize(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="default")
    parser.add_argument("--measures", nargs="+", default=["flickr", "verbs", "coco"])
    parser.add_argument("--words", nargs="+", default=[], help="for the measure 'names'")
    parser.add_argument("--limit", type=int, help="use only the first Flickr images")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    model = relscene.load(arguments.model, threads=arguments.threads)
    flickr = read_records(arguments.data / "flickr/val.jsonl")[: arguments.limit]
    measures = {
        "flickr": lambda: score_flickr(flickr, model.predict_many([x["image"] for x in flickr])),
        "verbs": lambda: measure_verbs(model, flickr),
        "coco": lambda: measure_coco(
            model, read_records(arguments.data / "coco/actions_val.jsonl")
        ),
        "names": lambda: measure_names(model, flickr, arguments.words),
    }
    print(model)
    for name in arguments.measures:
        print(name, measures[name](), flush=True)


if __name__ == "__main__":
    main()
