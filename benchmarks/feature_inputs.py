"""The input files and arguments of ``features.py``, in sizes proportional to a scale."""

import base64
import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice, product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import orjson

import relscene
from relscene.formats.coco_file import write_coco
from relscene.formats.csv_file import write_csv
from relscene.formats.graph_file import to_record

# The sizes at scale 1
IMAGE_COUNT, GRAPH_COUNT, BOX_COUNT, NAME_COUNT, QUERY_COUNT, DENSE_COUNT = 2, 100, 100, 10, 2, 5

_NOUNS = "person dog car chair table tree bag bottle horse bench".split()
_ADJECTIVES = "small large old new red white black wooden striped wet".split()
_PHRASES = "a {}", "the largest {}", "man next to a {}", "woman in a red dress without a {}"
_DENSE_PREDICATE_COUNT = 50

load_model = cache(relscene.load)


@dataclass(frozen=True)
class Inputs:
    """One scale's inputs. ``write_files`` writes them into ``directory``."""

    directory: Path
    scale: int
    model_name: str
    device: str

    @property
    def model(self):
        return load_model(self.model_name, device=self.device)

    @property
    def model_options(self):
        return ["--model", self.model_name, "--device", self.device]

    @property
    def image_paths(self):
        return sorted((self.directory / "photos").iterdir())

    @property
    def first_image_path(self):
        return self.image_paths[0]

    @property
    def output_path(self):
        """A path without a suffix, in a new directory at each access."""
        return Path(tempfile.mkdtemp(dir=self.directory), "output")

    @property
    def descriptions(self):
        texts = (phrase.format(noun) for noun, phrase in product(_NOUNS, _PHRASES))
        return list(islice(texts, QUERY_COUNT * self.scale))

    @property
    def search_text(self):
        """Differs between inputs, because an index caches the embeddings of queries."""
        return f"woman with a {self.directory.name} bag"

    @property
    def object_names(self):
        return list(islice(map(" ".join, product(_ADJECTIVES, _NOUNS)), NAME_COUNT * self.scale))

    @property
    def name_list(self):
        return ",".join(self.object_names)

    @property
    def training_settings(self):
        stages = "dense", "rescorer", "photos"
        return {"validation_fraction": 0} | {f"{stage}.steps": 2 * self.scale for stage in stages}

    @property
    def training_options(self):
        return [f"--set={name}={value}" for name, value in self.training_settings.items()]

    def expand_arguments(self, template):
        """Replace ``{0.name}`` by that attribute, and ``*name`` by that attribute's items."""
        return [
            argument
            for word in template.split()
            for argument in (getattr(self, word[1:]) if word[0] == "*" else [word.format(self)])
        ]

    def read_graphs(self, name):
        return list(relscene.read_graphs(self.directory / name))

    def read_boxes(self):
        """Return the ``boxes`` and ``labels`` arguments for the first image."""
        [graph] = self.read_graphs("boxes.jsonl")
        return {"boxes": graph.boxes.astype(int).tolist(), "labels": graph.labels}

    def read_scenes(self):
        """Return each image's path with its graph."""
        return list(zip(self.image_paths, self.read_graphs("scenes.jsonl"), strict=True))

    def build_download_requests(self, format_name):
        for path, graph in self.read_scenes():
            photo = base64.b64encode(path.read_bytes()).decode()
            body = {"name": path.name, "photo": photo, "graph": to_record(graph)}
            yield f"/page/downloads/{format_name}", json.dumps(body)


def write_files(inputs, source_paths):
    """Write every input, from the images at ``source_paths`` and the model's graphs of them."""
    from video import make_video  # slow to import

    directory, model, scale = inputs.directory, inputs.model, inputs.scale
    (directory / "photos").mkdir(parents=True)
    for index, path in enumerate(source_paths):  # the server would not follow symlinks
        shutil.copyfile(path, directory / f"photos/{index:03}{path.suffix}")
    graphs = list(model.predict_many(inputs.image_paths, top=20, threshold=0))
    relscene.write_graphs(directory / "scenes.jsonl", graphs)
    relscene.write_graphs(directory / "few-shot.jsonl", (_build_truth(g, 5) for g in graphs))
    relscene.write_graphs(directory / "boxes.jsonl", [_scatter_boxes(graphs[0], BOX_COUNT * scale)])
    make_video(directory / "clip.mp4", 10, scale)

    paths = list(islice(cycle(source_paths), GRAPH_COUNT * scale))
    names = [f"images/{index}{path.suffix}" for index, path in enumerate(paths)]
    (directory / "images").mkdir()
    for name, path in zip(names, paths, strict=True):
        (directory / name).symlink_to(path.absolute())
    graphs = [graph.replace(image=name) for name, graph in zip(names, cycle(graphs))]
    relscene.write_graphs(directory / "graphs.jsonl", graphs)
    truth = [_build_truth(graph, 10) for graph in graphs]
    relscene.write_graphs(directory / "truth.jsonl", truth)
    relscene.write_graphs(directory / "fine-tune.jsonl", truth[:4])  # that recipe's minimum
    write_csv(directory / "graphs.csv", graphs)
    write_coco(directory / "coco.json", graphs)
    located_graphs = (graph.replace(image=str(directory / graph.image)) for graph in graphs)
    relscene.write_label_studio(directory / "tasks.json", located_graphs)
    _write_cvat(directory / "annotations.xml", graphs)
    _write_yolo(directory, graphs)
    _write_dense_predictions(directory, graphs[: DENSE_COUNT * scale])
    with relscene.SearchIndex(directory / "graphs.db") as index:
        index.update(directory / "graphs.jsonl")
    with relscene.SearchIndex(directory / "photos.db") as index:
        index.update(directory / "photos", model=inputs.model_name, device=inputs.device)
    if model.is_open_vocabulary:
        _cache_text_embeddings(inputs)


def _cache_text_embeddings(inputs):
    """Embed each name and description, or the first interface that is timed would do it."""
    inputs.model.predict(inputs.first_image_path, object_names=inputs.object_names)
    inputs.model.refer_many(inputs.first_image_path, inputs.descriptions)


def _build_truth(graph, relation_count):
    """Keep every second relation and its objects, so that ``graph`` has false positives."""
    graph = graph.keep_relations(np.arange(len(graph.predicates))[::2][:relation_count])
    graph = graph.keep_objects(np.unique(graph.pairs))
    return graph.replace(object_scores=None, relation_scores=None)


def _scatter_boxes(graph, count):
    size, rng = np.array([graph.width, graph.height]), np.random.default_rng(0)
    corners = rng.uniform(0, 0.7, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.05, 0.3, (count, 2))]) * np.tile(size, 2)
    return relscene.SceneGraph(islice(cycle(_NOUNS), count), boxes.round(), image=graph.image)


def _write_cvat(path, graphs):
    root = ElementTree.Element("annotations")
    for graph in graphs:
        size = {"width": str(graph.width), "height": str(graph.height)}
        image = ElementTree.SubElement(root, "image", size, name=graph.image)
        for label, box, _ in graph.objects:
            corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, box), strict=True))
            ElementTree.SubElement(image, "box", corners, label=label)
    ElementTree.ElementTree(root).write(path)


def _write_yolo(directory, graphs):
    class_names = sorted({label for graph in graphs for label in graph.labels})
    (directory / "labels").mkdir()
    (directory / "labels/classes.txt").write_text("\n".join(class_names))
    for graph in graphs:
        start, end = np.hsplit(graph.boxes / ([graph.width, graph.height] * 2), 2)
        class_ids = [class_names.index(label) for label in graph.labels]
        rows = np.column_stack([class_ids, (start + end) / 2, end - start])
        np.savetxt(directory / f"labels/{Path(graph.image).stem}.txt", rows, "%g")


def _write_dense_predictions(directory, graphs):
    """Write Scene-Graph-Benchmark's output, with random scores for every pair and predicate."""
    from relscene.datasets.scene_graph_benchmark import compute_resized_size
    from relscene.inference.triplets import list_all_pairs

    records, rng = {}, np.random.default_rng(0)
    for index, graph in enumerate(graphs):
        pairs = list_all_pairs(len(graph.labels))
        scores = rng.dirichlet(np.ones(_DENSE_PREDICATE_COUNT + 1), len(pairs)).round(6)
        records[str(index)] = {
            "bbox": graph.rescale(*compute_resized_size(graph.width, graph.height)).boxes,
            "bbox_labels": rng.integers(1, len(_NOUNS) + 1, len(graph.labels)),
            "bbox_scores": graph.object_scores,
            "rel_pairs": pairs.tolist(),
            "rel_labels": scores[:, 1:].argmax(axis=1) + 1,
            "rel_scores": scores[:, 1:].max(axis=1),
            "rel_all_scores": scores,
        }
    info = {
        "idx_to_files": [graph.image for graph in graphs],
        "ind_to_classes": ["__background__", *_NOUNS],
        "ind_to_predicates": ["__background__", *map(str, range(_DENSE_PREDICATE_COUNT))],
    }
    for name, document in ("custom_prediction.json", records), ("custom_data_info.json", info):
        (directory / name).write_bytes(orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY))
