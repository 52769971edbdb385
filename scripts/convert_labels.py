"""Convert the shipped recipes' datasets to graph files.

    python scripts/convert_labels.py DATA OUTPUT

OUTPUT/annotated/ gets them in the built-in names, and OUTPUT/closed/ in VRD's.
OUTPUT/validation/ gets Flickr's validation graphs in VRD's names, only to score models on.
"""

import gzip
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from closed_names import keep_known_relations, map_graph

from relscene import SceneGraph, write_graphs
from relscene.datasets import open_dataset
from relscene.formats.image import read_header
from relscene.structures import boxes as box_ops
from relscene.text.lexicon import get_verb, load_lexicon

# Training images kept for choosing settings and for calibration.
HELD_OUT_COUNT, COCO_HELD_OUT_COUNT, UNLABELED_HELD_OUT_COUNT = 250, 120, 80
VALIDATION_COUNT = 250
OBJECTS, ATTRIBUTES, PREDICATES = load_lexicon()
PERSON_NAMES = OBJECTS.hyponyms["person"]
PLURAL = re.compile(
    r"\b(people|men|women|children|kids|boys|girls|group|players|two|three)\b", re.I
)


def read_records(path: Path) -> list[dict[str, Any]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file]


def choose_label(node: dict[str, Any], shared_phrases: set[str]) -> str:
    """Return the most specific built-in name on which an object's captions agree."""
    names = [node["label"], *node["names"]]
    label = next((name for name in names if OBJECTS.find_covered_names(name)), names[0])
    if not set(OBJECTS.find_covered_names(label)) & set(PERSON_NAMES):
        return label
    if all(PLURAL.search(phrase) and phrase not in shared_phrases for phrase in node["phrases"]):
        return "crowd"
    kinds = {OBJECTS.find_name(name) for name in names} & set(PERSON_NAMES[1:])
    if len(kinds) == 1:
        return str(kinds.pop())
    return "child" if {"child", "kid", "toddler"} & set(names) else "person"


def convert_flickr(path: Path) -> Iterator[SceneGraph]:
    for record in read_records(path):
        nodes, relations = record["objects"], record["relations"]
        counts = Counter(phrase for node in nodes for phrase in set(node["phrases"]))
        labels = [choose_label(node, {p for p in counts if counts[p] > 1}) for node in nodes]
        attributes = [
            [
                name
                for name in node.get("attributes", [])
                if (known := ATTRIBUTES.find_name(name))
                and (ATTRIBUTES.entries[known].category == "person")
                == (label in (*PERSON_NAMES, "child", "crowd"))
            ]
            for node, label in zip(nodes, labels, strict=True)
        ]
        yield SceneGraph(
            labels,
            [node["box"] for node in nodes],
            [(relation["subject"], relation["object"]) for relation in relations],
            [relation["predicate"] for relation in relations],
            attributes=attributes,
            image=str(path.parent / record["image"]),
            width=record["width"],
            height=record["height"],
        )


def find_caption_actions(caption: str) -> Iterator[tuple[str, str]]:
    """Yield (predicate, object name) for each "... man ... riding a brown horse" in a caption."""
    words = re.findall(r"[a-z]+", caption.lower())
    if not any(set(OBJECTS.find_covered_names(word)) & set(PERSON_NAMES) for word in words[:4]):
        return
    for start, word in enumerate(words):
        for end in (start + 2, start + 1) if get_verb(word) else ():
            if predicate := PREDICATES.synonyms.get(" ".join(words[start:end])):
                for offset, noun in enumerate(words[end : end + 4], end):
                    if noun in PREDICATES.synonyms or noun in ("and", "while"):
                        break
                    for name in (" ".join(words[offset : offset + 2]), noun):
                        if known := OBJECTS.find_name(name):
                            yield predicate, OBJECTS.entries[known].family
                break


def convert_coco(path: Path) -> Iterator[SceneGraph]:
    """Add the actions that the captions state, each on the most overlapping pair of boxes."""
    for record in read_records(path):
        labels = [node["label"] for node in record["objects"]]
        boxes = np.array([node["box"] for node in record["objects"]], float).reshape(-1, 4)
        families = np.array(
            [OBJECTS.entries[OBJECTS.find_name(name) or ""].family for name in labels]
        )
        sizes = np.sqrt(box_ops.area(boxes))
        affinity = box_ops.containment_matrix(boxes, boxes).T * sizes[:, None] * sizes**0.5
        triplets = set()
        for caption in record["captions"]:
            for predicate, family in find_caption_actions(caption):
                scores = affinity * (families == "person")[:, None] * (families == family)
                if family != "person" and scores.any():
                    triplets.add((*divmod(int(scores.argmax()), len(boxes)), predicate))
        yield SceneGraph(
            labels,
            boxes,
            [triplet[:2] for triplet in sorted(triplets)],
            [triplet[2] for triplet in sorted(triplets)],
            image=str(path.parent / record["image"]),
            width=record["width"],
            height=record["height"],
        )


def read_dataset(path: Path, **options: Any) -> Iterator[SceneGraph]:
    dataset = open_dataset(path, **options)
    for graph in dataset.graphs:
        header = read_header(image_path := dataset.photo(graph))
        yield graph.replace(image=str(image_path), width=header.width, height=header.height)


def create_empty_graph(image_path: Path) -> SceneGraph:
    header = read_header(image_path)
    return SceneGraph(image=str(image_path), width=header.width, height=header.height)


def main(data_directory: Path, output_directory: Path) -> None:
    flickr = list(convert_flickr(data_directory / "flickr/train.jsonl.gz"))
    vrd_list = data_directory / "vrd/photos_train.txt"
    coco = list(convert_coco(data_directory / "coco/boxes_train.jsonl.gz"))
    unlabeled = sorted((data_directory / "unlabelled").iterdir())[UNLABELED_HELD_OUT_COUNT:]
    datasets = {
        "flickr": flickr[HELD_OUT_COUNT:],
        "flickr_held_out": flickr[:HELD_OUT_COUNT],
        "coco": coco[:-COCO_HELD_OUT_COUNT],
        "coco_actions": list(read_dataset(data_directory / "coco/actions_train.jsonl")),
        "vrd": read_dataset(data_directory / "vrd", split="test", only=vrd_list),
        "vg": list(read_dataset(data_directory / "vg/with_photos.jsonl")),
        "unlabeled": map(create_empty_graph, unlabeled),
    }
    for name, graphs in datasets.items():
        write_graphs(output_directory / "annotated" / f"{name}.jsonl", graphs)
    for name in ("flickr", "coco", "coco_actions", "vg"):
        write_graphs(output_directory / "closed" / f"{name}.jsonl", map(map_graph, datasets[name]))
    validation = islice(convert_flickr(data_directory / "flickr/val.jsonl"), VALIDATION_COUNT)
    graphs = (keep_known_relations(map_graph(graph)) for graph in validation)
    write_graphs(output_directory / "validation/flickr.jsonl", graphs)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
