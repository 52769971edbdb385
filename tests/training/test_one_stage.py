"""Training RRM, SGTR and SSAS. The recipes use the keys that relscene 0.1 documented."""

import numpy as np
import pytest
import torch
import untrained
from PIL import Image
from safetensors.torch import save_file

import relscene
from relscene.checkpoints.format import read_checkpoint
from relscene.errors import DataError, UsageError
from relscene.inference.preprocessing import resize_image
from relscene.models.backbones.detr import DETR
from relscene.models.registry import build_model
from relscene.structures.vocabulary import Vocabulary

TRUNK = untrained.one_stage(untrained.RRM)["trunk"]
SCHEDULE = {"steps": 2, "batch": 2, "rate": 1e-3}


@pytest.fixture
def train(blocks, tmp_path):
    """Return a function that trains on ``blocks`` with the given recipe settings."""

    def run_training(data_path=blocks / "train.jsonl", **settings):
        (recipe_path := tmp_path / "empty.toml").write_text("calibration = 0")
        options = {"recipe": recipe_path, "settings": settings, "runtime": "torch"}
        return relscene.train(data_path, tmp_path / "run", **options)

    return run_training


@pytest.fixture
def two_stage_path(tmp_path, tiny_networks, monkeypatch):
    monkeypatch.setenv("RELSCENE_PRETRAINED", str(tiny_networks))
    return untrained.save_checkpoint(tmp_path / "two-stage.safetensors", untrained.two_stage())


def test_detector_is_kept_while_the_decoder_learns_a_predicate(
    train, two_stage_path, blocks, tmp_path
):
    image_paths = [blocks / "0.png", blocks / "1.png"]
    two_stage = relscene.load(two_stage_path, runtime="torch")
    graphs = [two_stage.predict(path, top=3, threshold=0) for path in image_paths]
    predicate = next(name for name in untrained.NAMES.predicates if name != graphs[0].predicates[0])
    relscene.write_graphs(
        tmp_path / "graphs.jsonl", [g.replace(predicates=[predicate] * 3) for g in graphs]
    )
    result = train(
        tmp_path / "graphs.jsonl",
        start=two_stage_path,
        decoder=untrained.RRM,
        graphs={"steps": 2},
        triplets={"steps": 15, "batch": 2, "rate": 2e-2},
        matching={"no_object": 1, "least_overlap": 0.45},
        views=1,
        hold_out=0,
    )
    assert (
        relscene.load(result.path, runtime="torch").rank(image_paths[0]).predicates[0] == predicate
    )
    trained = read_checkpoint(result.path).state_dict
    initial = read_checkpoint(two_stage_path).state_dict
    kept = {name for name, tensor in initial.items() if np.array_equal(trained.get(name), tensor)}
    assert kept == {name for name in initial if name.startswith(("detector.", "words"))}


def test_frozen_detector_requires_relations_in_the_initial_vocabulary(train, two_stage_path):
    with pytest.raises(DataError, match="vocabulary"):
        train(start=two_stage_path, decoder=untrained.SGTR, triplets=SCHEDULE)


def test_sgtr_trains_its_detr_first_and_then_freezes_it(train, tmp_path):
    result = train(
        trunk=TRUNK,
        decoder=untrained.SGTR,
        entities=SCHEDULE,
        triplets=SCHEDULE,
        freeze_trunk=True,
        backbone_rate=0.5,
        short_sides=[64, 96],
    )
    [entities_path] = tmp_path.glob("run/stages/entities*")
    detector, trained = torch.load(entities_path), read_checkpoint(result.path).state_dict
    unchanged = {
        name for name, value in detector.items() if np.array_equal(value.half(), trained[name])
    }
    assert unchanged == {name for name in detector if name.startswith("backbones.")}
    assert unchanged


def test_trunk_starts_as_a_detector_of_coco_classes(samples):
    config = {"kind": "one-stage", "trunk": {"short_side": 320}, "decoder": untrained.RRM}
    model = build_model(config, Vocabulary(["gizmo", "spoon", "cup"], ["on"])).eval()
    model.load_coco_detector(DETR)
    trunk = model.backbones["trunk"]
    pixels = torch.tensor(resize_image(Image.open(samples / "coffee.png"), trunk.metadata.view))
    with torch.no_grad():
        states = trunk(pixels[None], torch.tensor([pixels.shape[:2]]))["entity_states"][:, -1]
        entities = model.detect_entities(states)
    probability, index = entities.compute_probabilities()[0, :, 2].max(0)
    assert probability > 0.9
    np.testing.assert_allclose(entities.boxes[0, index], [0.28, 0.04, 0.69, 0.75], atol=0.05)


def test_trunk_starts_from_an_imagenet_classifier_and_keeps_its_stem(train, tmp_path, monkeypatch):
    prefix = "backbones.trunk.detr.backbone.conv_encoder.model."
    model = untrained.build_random_model(untrained.one_stage(untrained.RRM))
    initial = model.get_submodule(prefix[:-1]).state_dict()
    (tmp_path / "tiny/resnet").mkdir(parents=True)
    save_file(initial, tmp_path / "tiny/resnet/model.safetensors")
    monkeypatch.setenv("RELSCENE_PRETRAINED", str(tmp_path))
    trunk = TRUNK | {"start": {"name": "tiny/resnet", "revision": "1"}}
    result = train(trunk=trunk, decoder=untrained.RRM, triplets=SCHEDULE, hold_out=0, seed=1)
    trained = read_checkpoint(result.path).state_dict
    for layer, is_frozen in (("conv1", True), ("layer1.0.conv1", True), ("layer2.0.conv1", False)):
        name = f"{layer}.weight"
        np.testing.assert_allclose(trained[prefix + name], initial[name], atol=1e-2)
        assert np.array_equal(trained[prefix + name], initial[name].half()) == is_frozen


def test_ssas_learns_to_locate_subject_and_object(train):
    config = {
        "frozen": {"dino_side": 98, "dino_layers": [1]},
        "width": 16,
        "iterations": 1,
        "layers": 1,
    }
    result = train(referring=config, views=1, photos={"epochs": 25, "batch": 8, "rate": 1e-2})
    assert min(result.card.scores.values()) > 60


def test_shipped_ssas_recipe_trains_with_a_resnet(blocks, tmp_path):
    settings = {"referring.backbone": "resnet50", "referring.grid": 4, "words": False}
    settings |= {"shifts.steps": 1, "photos.steps": 1, "photos.batch": 2, "calibration": 0}
    options = {"recipe": "ssas", "settings": settings, "runtime": "torch"}
    result = relscene.train(blocks / "train.jsonl", tmp_path / "run", **options)
    assert list(read_checkpoint(result.path).metadata.backbones) == ["resnet"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start": "rrm"}, "must name a two-stage model"),
        ({"start": "easg", "freeze_trunk": True}, "freeze_trunk"),
        ({"model.kind": "proposal-one-stage"}, "set model.kind to detector-one-stage"),
        ({"start": "easg", "trunk": TRUNK}, "remove initial_checkpoint"),
        ({"trunk": {"backbone": "vgg16"}}, "resnet50 or resnet101"),
        ({"trunk": TRUNK, "decoder.heads": 7}, "divisible by heads"),
        ({"trunk": TRUNK, "decoder.fmj": False}, "fmj"),
    ],
)
def test_invalid_recipe_is_refused(train, settings, message):
    with pytest.raises(UsageError, match=message):
        train(decoder=untrained.RRM, **settings)
