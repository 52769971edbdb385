"""Every kind of shipped model in a caller's own loop, at tiny size."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import untrained as tiny
from torch.utils.data import DataLoader

import relscene
from relscene import nn
from relscene.datasets import open_dataset
from relscene.errors import UsageError

CONFIGS = {
    "default": tiny.OPEN_VOCABULARY,
    "easg": tiny.two_stage(),
    "rrm": tiny.detector_one_stage(tiny.RRM),
    "ssas": tiny.SSAS,
}

pytestmark = pytest.mark.usefixtures("working_directory")


def load_batch(dataset, **options):
    return next(iter(DataLoader(dataset, 4, collate_fn=nn.collate_samples, **options)))


def copy_parameters(module):
    return {name: parameter.clone() for name, parameter in module.network.named_parameters()}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_step_changes_the_model_and_its_checkpoint_predicts_the_same_graphs(name, untrained):
    module = nn.prepare_training(untrained(CONFIGS[name]), data=open_dataset("train.jsonl"))
    dataset = pickle.loads(pickle.dumps(module.create_dataset()))  # as for a spawned worker
    optimizer, initial = torch.optim.SGD(module.parameters(), 1e-3), copy_parameters(module)
    sum(module.compute_losses(load_batch(dataset)).values()).backward()
    optimizer.step()
    changed = [key for key, x in copy_parameters(module).items() if not x.equal(initial[key])]
    assert changed and not any(key.startswith("backbones.") for key in changed)
    assert module.network.training and not module.network.backbones.training

    batch = load_batch(module.create_dataset("validation.jsonl"))
    assert sum(module.compute_losses(batch).values()).isfinite()
    module.save_checkpoint("trained.safetensors")
    model = relscene.load("trained.safetensors", device="cpu", runtime="torch")
    saved = nn.load_module("trained.safetensors")
    module.load_state_dict(saved.state_dict(), strict=False)  # rounded to float16
    if name == "ssas":
        assert model.refer("photo.jpg", ("person", "on", "horse"), threshold=0)
        assert saved.network(batch.inputs, torch.zeros(4, 3, dtype=int)).maps.shape == (4, 2, 4, 4)
    for task in set(module.tasks) - {"refer"}:
        actual, truth = module.predict_graphs(batch, task)[1], batch.graphs[1]
        boxes, labels = truth.boxes if task != "sgdet" else None, truth.labels
        expected = model.rank(
            truth.image, boxes=boxes, labels=labels if task == "predcls" else None
        )
        assert expected.predicates and actual.labels == expected.labels
        assert (actual.image, actual.predicates[0]) == (truth.image, expected.predicates[0])
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.11)
        np.testing.assert_allclose(actual.relation_scores, expected.relation_scores, atol=1e-3)
    assert module.network.training
    assert copy.deepcopy(module).compute_losses(batch)


def test_a_checkpoint_keeps_the_weights_that_its_start_stage_hook_initializes(
    untrained, monkeypatch
):
    path = untrained(tiny.SSAS)
    expected = (loaded := nn.load_module(path)).network.classes.weight
    monkeypatch.setattr(
        type(loaded.network), "start_stage", lambda self, *_: self.classes.weight.data.zero_()
    )
    module = nn.prepare_training(path, data="train.jsonl")
    assert module.network.classes.weight.equal(expected) and module.vocabulary == tiny.NAMES


def test_a_stage_selects_its_losses_and_parameters(untrained):
    module = nn.prepare_training(untrained(tiny.two_stage()), data="train.jsonl")
    module.start_stage("dense")
    assert "predicates" not in module.compute_losses(load_batch(module.create_dataset()))
    assert module.network.detector.training and not module.network.head.training
    module.start_stage("pairs")
    batch = load_batch(module.create_dataset())
    assert "predicates" in module.compute_losses(batch) and not batch.inputs
    with pytest.raises(UsageError, match="no images"):
        module(batch)
    with pytest.raises(UsageError, match=r"one of .*photos, not 'other'"):
        module.start_stage("other")


def test_validation_graphs_may_be_empty_or_have_other_names(untrained):
    first, second, *_ = relscene.read_graphs("validation.jsonl")
    graphs = [first.keep_objects([]), second.replace(labels=["dog", "person"], predicates=["by"])]
    relscene.write_graphs("other.jsonl", graphs)
    module = nn.prepare_training(untrained(tiny.OPEN_VOCABULARY), data="train.jsonl")
    batch = load_batch(module.create_dataset("other.jsonl"))
    assert sum(module.compute_losses(batch).values()).isfinite()
    actual = module.predict_graphs(batch, "predcls")
    assert [graph.labels for graph in actual] == [graph.labels for graph in graphs]


def test_initialization_and_augmentation_follow_the_seed_of_torch(untrained):
    untrained(tiny.SSAS)  # sets the directory of the pretrained weights

    def sample_run(seed):
        torch.manual_seed(seed)
        settings = {"model": tiny.SSAS, "view_count": 4}
        module = nn.prepare_training(recipe="ssas", data="train.jsonl", settings=settings)
        boxes = load_batch(module.create_dataset()).targets.boxes
        return module.network.roles[0].weight, boxes

    first, repeated, other = map(sample_run, (0, 0, 1))
    assert all(map(torch.equal, first, repeated, strict=True))
    assert not any(map(torch.equal, first, other, strict=True))


def test_misuse_names_its_cause(untrained):
    path = untrained(tiny.detector_one_stage(tiny.RRM))
    for options, message in [
        ({"recipe": "rrm"}, "model excludes recipe"),
        ({"settings": {"validation_fraction": 0.1}}, "cannot contain validation_fraction"),
        ({"settings": {"model.decoder.width": 8}}, "cannot contain model.decoder"),
        ({"settings": {"triplets.epochs": 0}}, "every stage has 0 epochs"),
    ]:
        with pytest.raises(UsageError, match=message):
            nn.prepare_training(path, data="train.jsonl", **options)
    module = nn.prepare_training(path, data="train.jsonl")
    for call, message in [
        (lambda: module.predict_graphs(load_batch(module.create_dataset())), "are augmented"),
        (lambda: module(module.read_images(["photo.jpg"]), "predcls"), "tasks are sgdet, refer"),
        (lambda: module.compute_losses(module.read_images(["photo.jpg"])), "no targets"),
        (lambda: module.read_images("photo.jpg"), "list of images"),
        (lambda: module.read_images([]), "at least one image"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_pair_targets_and_their_loss():
    triplets = torch.tensor([[[0, 1, 0], [0, 1, 1], [-1, -1, -1]]])
    targets = nn.Targets(None, torch.zeros(1, 2), None, triplets, None, None, {})
    is_true = nn.losses.build_pair_targets(targets, 2)
    assert is_true[0].tolist() == [[[0, 0, 1], [1, 1, 0]], [[0, 0, 1], [0, 0, 1]]]
    logits, rows = torch.randn(4, 3), is_true.flatten(0, 2)
    expected = torch.nn.functional.cross_entropy(logits, rows / rows.sum(1, keepdim=True))
    torch.testing.assert_close(nn.losses.compute_predicate_loss(logits, rows), expected)
    assert nn.losses.compute_predicate_loss(logits[:0], rows[:0]) == 0


def test_the_package_and_the_registry_import_without_torch():
    code = "import sys, relscene.models.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
