"""Run one step of each stage of a paper's recipe, at its full size, with a batch of one image.

    python benchmarks/paper_steps.py DATA RECIPE --out runs/steps [--random-weights]

Four VRD images replace the data set, with its number of classes and predicates. Prints each stage's
forward and backward FLOPs and the peak memory, and leaves a checkpoint of the paper's size in --out
for benchmarks/predict.py. --random-weights skips the download of the initial weights.
"""

import argparse
import resource
import tempfile
from pathlib import Path
from unittest.mock import patch

from tables import row
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import relscene
from relscene.checkpoints.format import read_checkpoint
from relscene.datasets import open_dataset
from relscene.training.recipe_loader import plan_training, read_recipe
from relscene.training.trainer import Trainer

IMAGE_COUNT = 4
VOCABULARY_SIZES = {"vg": (150, 50), "open-images": (601, 30), "vrd": (100, 70)}


def write_dataset(data, directory, class_count, predicate_count):
    """Write images.jsonl, and names.jsonl, whose graphs add every name to the vocabulary."""
    vrd = open_dataset(data / "vrd", split="test", only=data / "vrd/photos_train.txt")
    labels = [f"class {index}" for index in range(class_count)]
    predicates = [f"predicate {index}" for index in range(predicate_count)]
    graphs = [
        graph.replace(
            image=str(vrd.photo(graph).absolute()),
            labels=[labels[vrd.vocabulary.find_object(name)] for name in graph.labels],
            predicates=[
                predicates[vrd.vocabulary.find_predicate(name) % predicate_count]
                for name in graph.predicates
            ],
        )
        for graph in [graph for graph in vrd.graphs if len(graph.labels) > 4][:IMAGE_COUNT]
    ]
    relscene.write_graphs(directory / "images.jsonl", graphs)
    boxes, pairs = [[0, 0, 10, 10]] * class_count, [[0, 1]] * predicate_count
    names = relscene.SceneGraph(labels, boxes, pairs, predicates, image="names", width=9, height=9)
    relscene.write_graphs(directory / "names.jsonl", [names])


def build_settings(recipe, stage_names, *, random_weights):
    """Return the overrides that shorten ``recipe``."""
    stage = {"steps": 1, "batch_size": 1, "micro_batch_count": 1, "plateau": None, "patience": None}
    names_source = {"path": "names.jsonl", "use_images": False, "sampling_weight": 1e-9}
    settings = dict.fromkeys(stage_names, stage) | {
        "sources": [{"path": "images.jsonl"}, names_source],
        "validation": None,
        "validation_fraction": 0,
        "short_sides": [],
        "feature_cache": False,
    }
    if recipe.model.get("kind") == "one-stage":
        return settings | ({"model.trunk.start": None} if random_weights else {})
    if "rcnn" in stage_names:  # an untrained detector's scores are all low
        settings["model.detector.least_score"] = 0
    return settings | ({"backbone_weights": ""} if random_weights else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("recipe")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    recipe, flop_counts, fit = read_recipe(arguments.recipe), [], Trainer.fit
    stage_names = list(plan_training(recipe, arguments.data).stages)

    def fit_and_count(trainer):
        # The counter cannot see into the CPU's fused attention kernel.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            weights = fit(trainer)
        flop_counts.append(counter.get_total_flops())
        return weights

    with tempfile.TemporaryDirectory() as directory, patch.object(Trainer, "fit", fit_and_count):
        write_dataset(arguments.data, Path(directory), *VOCABULARY_SIZES[recipe.protocol])
        settings = build_settings(recipe, stage_names, random_weights=arguments.random_weights)
        options = {"recipe": arguments.recipe, "precision": "fp32", "threads": arguments.threads}
        result = relscene.train(directory, arguments.out, settings=settings, **options)

    peak_memory = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 976e3:.1f} GB"
    size = sum(tensor.size for tensor in read_checkpoint(result.path).state_dict.values())
    for name, count in zip(stage_names, flop_counts, strict=True):
        row(
            f"`{arguments.recipe}`", f"{size / 1e6:.0f} M", peak_memory, name, f"{count / 1e9:,.0f}"
        )


if __name__ == "__main__":
    main()
