"""Trains and scores variants of a shipped recipe, all of which have the same frozen detector."""

import hashlib
from functools import cache, wraps
from pathlib import Path

import relscene
from relscene.checkpoints.format import RUN_FILE, find_checkpoint, read_checkpoint
from relscene.cli.train import parse_override
from relscene.datasets import open_dataset
from relscene.evaluation.model_runner import ModelRunner
from relscene.filesystem import hash_value
from relscene.inference.backends import RuntimeOptions
from relscene.inference.backends.mixed import MixedBackend
from relscene.models.detectors.ensemble import EnsembleDetector
from relscene.training.recipe_loader import read_recipe
from relscene.training.sessions import load_without_export
from relscene.training.sources import open_source


def add_arguments(parser, output_directory):
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path(output_directory))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--retrain", action="store_true", help="add the paper's ablations")
    parser.add_argument("--set", action="append", default=[], type=parse_override)  # for those


def open_validation_sets(data_directory):
    """Return VRD's validation images, and Flickr's in VRD's names."""
    vrd = open_source(read_recipe("easg").validation, data_directory)
    return vrd, open_dataset(data_directory / "derived/validation/flickr.jsonl")


def train_variant(recipe, settings, arguments):
    """Return the shipped checkpoint, or with ``settings`` one that is trained once into --out."""
    if not settings:
        return read_checkpoint(find_checkpoint(recipe))
    directory = arguments.out / f"{recipe}-{hash_value(settings)[:8]}"
    if not (directory / RUN_FILE).exists():
        options = {"settings": settings | {"validation": None}, "threads": arguments.threads}
        relscene.train(arguments.data, directory, recipe=recipe, **options)
    return read_checkpoint(directory / RUN_FILE)


def load_variant(checkpoint, arguments, **options):
    """Return a model that reuses the backbone and detector outputs of the earlier ones."""
    _memoize_frozen_parts()
    runtime = RuntimeOptions("cpu", threads=arguments.threads)
    return load_without_export(checkpoint, runtime, **options)


def predict_dataset(model, dataset, task="sgdet"):
    return list(ModelRunner(dataset, task).predictions(model))


@cache
def _memoize_frozen_parts():
    def get_backbone_key(graph, inputs):
        return graph.is_backbone and hashlib.sha1(inputs["pixels"]).digest()

    def get_detector_key(features, *tensors):
        tensors = (features["detr_states"], *tensors)
        return tuple(None if x is None else x.numpy().tobytes() for x in tensors)

    _memoize_method(MixedBackend, "run_graph", get_backbone_key)
    for name in ("detect_objects", "classify_boxes"):
        _memoize_method(EnsembleDetector, name, get_detector_key)


def _memoize_method(owner, name, get_key):
    """Share a method's results among all instances. A false key disables that for one call."""
    method, results = getattr(owner, name), {}

    @wraps(method)
    def call_memoized(self, *arguments):
        if not (key := get_key(*arguments)):
            return method(self, *arguments)
        if key not in results:
            results[key] = method(self, *arguments)
        return results[key]

    setattr(owner, name, call_memoized)
