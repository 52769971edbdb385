"""Every shipped recipe is valid as written, and trains for two steps per stage at tiny size."""

from functools import cache
from pathlib import Path

import pytest
import torch
import untrained
from label_with_teacher import Teacher
from PIL import Image
from safetensors.torch import save_file
from torch.utils._pytree import tree_map
from untrained import (
    DENSE,
    EASG,
    FREQ,
    MOTIFS,
    OPEN_VOCABULARY,
    RCNN,
    RRM,
    SGTR,
    SINGLE_BACKBONE,
    SSAS,
)

from relscene import read_graphs
from relscene.filesystem import hash_file
from relscene.inference.backends import RuntimeOptions
from relscene.inference.preprocessing import resize_image, stack_views
from relscene.models.backbones.base import PretrainedModule
from relscene.models.open_vocabulary.distillation import get_teacher_path
from relscene.models.open_vocabulary.region_network import RegionNetwork
from relscene.training import stage_runner
from relscene.training.metric_logger import read_log
from relscene.training.recipe import Recipe
from relscene.training.recipe_loader import list_shipped_recipes, plan_training, read_recipe
from relscene.training.run import run_recipe

DECODERS, HEADS = {"rrm": RRM, "sgtr": SGTR}, {"freq": FREQ, "motifs": MOTIFS, "easg": EASG}


def shrink_model(settings):
    """Return the [model] table with tiny sizes and the same structure."""
    match settings.get("kind"):
        case "one-stage":
            return untrained.one_stage(DECODERS[settings["decoder"]["kind"]])
        case "detector-one-stage":
            return settings | {"decoder": DECODERS[settings["decoder"]["kind"]]}
        case "open-vocabulary":
            return settings | (SINGLE_BACKBONE if "heatmap_names" in settings else OPEN_VOCABULARY)
        case "ssas":
            return settings | SSAS
    tiny = {}
    if detector := settings.get("detector"):
        tiny["detector"] = RCNN if detector.get("kind") == "rcnn" else DENSE
    if head := settings.get("head"):
        tiny["head"] = HEADS[head["kind"]]
    return settings | tiny


@torch.no_grad()
def write_teacher_outputs(settings, data_directory):
    """Label the training images with the initial checkpoint, through the script's ``Teacher``."""
    teacher = Teacher(settings["initial_checkpoint"])
    (directory := Path(settings["teacher_outputs"])).mkdir()
    views = [backbone.view for backbone in teacher.model.describe().backbones.values()]
    for graph in read_graphs(data_directory / "train.jsonl"):
        image = Image.open(path := data_directory / graph.image).convert("RGB")
        batch = stack_views([tuple(resize_image(image, view) for view in views)])
        features = teacher.model.extract_features(tree_map(torch.tensor, batch))
        graph = graph.replace(width=image.width, height=image.height)
        _, outputs = teacher.label_image(graph, features, is_coco=False)
        save_file(outputs, get_teacher_path(directory, hash_file(path)))


def train_tiny(name, data_directory, directory, get_parent=None):
    """Train a recipe on one step's worth of blocks, and return its checkpoint and stage names."""
    recipe = read_recipe(name)
    plan = plan_training(recipe, data_directory)
    stage_names = list(plan.stages)
    settings = recipe.model_dump() | {
        "model": shrink_model(recipe.model),
        "sources": [{"path": "train.jsonl"}, {"path": "train.jsonl", "use_images": False}],
        "validation": {"path": "validation.jsonl"},
        "view_count": min(recipe.view_count, 1),
        "short_sides": [64, 96] if recipe.short_sides else [],
        "calibration_image_count": min(recipe.calibration_image_count, 1),
    }
    parent_keys = [key for key in ("initial_checkpoint", "detector", "head") if settings.get(key)]
    for key in parent_keys:
        names = settings[key]
        is_pair = not isinstance(names, str)
        settings[key] = [str(get_parent(x)) for x in names] if is_pair else str(get_parent(names))
    settings.pop("backbone_weights", None)
    if "teacher_outputs" in settings:
        settings["teacher_outputs"] = str(directory.with_name(f"{directory.name}-teacher"))
        write_teacher_outputs(settings, data_directory)
    if not parent_keys and (not recipe.model or name == "easg-dense"):
        settings["model"] = untrained.two_stage()
    for stage_name in stage_names:
        settings[stage_name] = settings.get(stage_name, {}) | {"steps": 2, "batch_size": 4}
    recipe = Recipe.model_validate(settings)
    return run_recipe(recipe, data_directory, directory, RuntimeOptions("cpu")), stage_names


@pytest.fixture(scope="module")
def get_parent(blocks, tmp_path_factory):
    """Trains a recipe's tiny run, which stands in for the shipped models that recipes build on.

    While it is in use, pretrained modules keep their random weights.
    """

    @cache
    def train_parent(name):
        train_tiny(name, blocks, directory := tmp_path_factory.mktemp("parent"), train_parent)
        return directory

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PretrainedModule, "load_pretrained", lambda self: self.requires_grad_(False))
        patch.setattr(RegionNetwork, "create_text_encoder", lambda self: untrained.embed_texts)
        patch.setattr(stage_runner, "_embed_names", untrained.embed_names)
        yield train_parent


@pytest.mark.parametrize("name", list_shipped_recipes())
def test_a_shipped_recipe_credits_its_data_and_trains(name, blocks, get_parent, tmp_path):
    recipe = read_recipe(name)
    is_credited = all(source.credit and source.terms for source in recipe.sources)
    assert is_credited == ("sources" in recipe.model_fields_set)
    checkpoint, stage_names = train_tiny(name, blocks, tmp_path, get_parent)
    assert checkpoint.card.scores
    finished = [row["stage"] for row in read_log(tmp_path) if row["step"] == 2 and row["held_out"]]
    assert finished == stage_names
    assert ("teacher_embeddings" in str(read_log(tmp_path))) == (name == "fast")
