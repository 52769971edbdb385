"""Recipe files, overrides and the migration of former keys."""

import pytest
from training import toy

from relscene.cli.train import parse_override
from relscene.errors import UsageError
from relscene.training.recipe_loader import plan_training, read_recipe, resolve_recipe

pytestmark = pytest.mark.usefixtures("train_toy")


def plan_text(directory, text, *overrides):
    (directory / "base.toml").write_text(toy.RECIPE)
    (directory / "a.toml").write_text(text)
    recipe = read_recipe(str(directory / "a.toml"), dict(map(parse_override, overrides)))
    return plan_training(recipe, directory)


def test_former_keys_give_the_same_plan_as_current_ones(tmp_path):
    former = """extends = "base.toml"
        views = 3
        hold_out = 0.2
        sources = [{ photos = false, share = 0.5 }]
        photos = { batch = 7, parts = 3, rate = 1, optimiser = "sgd", drops = [0.5], drop = 0.2 }
    """
    current = """extends = "base.toml"
        view_count = 3
        validation_fraction = 0.2
        sources = [{ use_images = false, sampling_weight = 0.5 }]
        [photos]
        batch_size = 7
        micro_batch_count = 3
        learning_rate = 0.1
        optimizer = "sgd"
        lr_milestones = [0.5]
        lr_gamma = 0.2"""
    plan = plan_text(tmp_path, former, "photos.learning_rate=0.25", "photos.clip=9")
    assert plan == plan_text(tmp_path, current, "photos.rate=0.25", "photos.max_grad_norm=9")
    assert plan.stages["photos"].learning_rate == 0.25 and plan.stages["photos"].epochs == 4


def test_a_recipe_can_skip_and_append_stages(tmp_path):
    text = 'extends = "base.toml"\nstages.last = { batch_size = 2, learning_rate = 0.1 }'
    stages = plan_text(tmp_path, text, "boxes.epochs=0", "last.epochs=3").stages
    assert {name: stage.epochs for name, stage in stages.items()} == {"photos": 4, "last": 3}
    text = 'extends = "base.toml"\nphotos.epochs = 5'
    assert plan_text(tmp_path, text, "stages.photos.epochs=6").stages["photos"].epochs == 6


@pytest.mark.parametrize(
    ("text", "expected_model"),
    [
        ("referring = { grid = 4 }", {"kind": "ssas", "grid": 4}),
        (
            "trunk = {}\ndecoder.kind = 'rrm'",
            {"kind": "one-stage", "trunk": {}, "decoder": {"kind": "rrm"}},
        ),
        (
            "start = 'easg'\ndecoder.kind = 'sgtr'",
            {"kind": "detector-one-stage", "decoder": {"kind": "sgtr"}},
        ),
    ],
)
def test_former_model_tables_select_their_architecture(tmp_path, text, expected_model):
    (tmp_path / "a.toml").write_text(text)
    assert read_recipe(str(tmp_path / "a.toml")).model == expected_model


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sead = 1", "sead: unknown setting"),
        ("photo.epochs = 1", "photo: unknown setting; this model's stages are boxes, photos"),
        ("photos.epoch = 1", "epoch: unknown setting"),
        ("photos = { rate = 1, learning_rate = 2 }", "set only one"),
        ("photos.rate = nan", "learning_rate"),
        ("model.kind = 'other'", "model.kind must be one of"),
        ("stages.'../up' = {}", "stage name"),
        ("validation.name = 'other'", "not the name of any source"),
        ("views = ", "not TOML"),
        ("crop_scale = [0.9, 0.5]", "crop_scale"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep-array"),
        pytest.param("a." * 900 + "a = 1", "nested too deeply", id="deep-table"),
    ],
)
def test_an_invalid_recipe_names_its_cause(tmp_path, line, cause):
    with pytest.raises(UsageError, match=cause):
        plan_text(tmp_path, f'extends = "base.toml"\n{line}')


def test_a_cycle_of_extends_is_refused(tmp_path):
    with pytest.raises(UsageError, match="cycle"):
        plan_text(tmp_path, 'extends = "a.toml"')


def test_a_shipped_model_name_fine_tunes_that_model_on_a_users_data(blocks):
    recipe = resolve_recipe("motifs", blocks / "train.jsonl", {}, {})
    assert (recipe.initial_checkpoint, recipe.validation_fraction) == ("motifs", 0.1)
    assert not resolve_recipe(
        "motifs", blocks / "train.jsonl", {}, {"detector": "easg"}
    ).initial_checkpoint
    assert [source.credit for source in recipe.sources] == ["train.jsonl"]
