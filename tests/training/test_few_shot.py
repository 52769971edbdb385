"""Few-shot training, over a fake network that detects the colored blocks by their pixels."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from untrained import OPEN_VOCABULARY, save_checkpoint

import relscene
from relscene import SceneGraph
from relscene.checkpoints.format import read_checkpoint, write_checkpoint
from relscene.errors import DataError, ModelError, UsageError
from relscene.inference import session
from relscene.inference.adapter import create_inputs
from relscene.inference.graphs import flatten_fields, list_graphs
from relscene.inference.triplets import list_all_pairs
from relscene.structures.name_table import unpack_name_table
from relscene.structures.predictions import Predictions
from relscene.training.few_shot import regression
from relscene.training.few_shot.settings import find_unsupported_setting

EAGER = {"runtime": "torch", "device": "cpu"}
# A person, a head, a horse, and a hat that lies elsewhere.
BOXES = np.array([[10, 10, 40, 90], [15, 10, 35, 25], [50, 40, 95, 90], [60, 5, 80, 20]])
NAMES = OPEN_VOCABULARY["names"]
ROWS = [NAMES["objects"].index(name) for name in ("man", "hat", "horse", "hat")]


def run_fake_network(self, name, inputs):
    """Detect ``BOXES``. The head scores as a hat only if the image has red pixels."""
    has_hat = (inputs["pixels"] == (255, 0, 0)).all(axis=-1).any()
    objects, predicates = (
        unpack_name_table(inputs[f"text.{k}"]) for k in ("objects", "predicates")
    )
    labels = objects.output_indices[ROWS].astype(np.int64)
    scores = np.float32([0.9, 0.7 if has_hat else 0.02, 0.9, 0.5]) * (labels >= 0)
    if name == "predcls":
        scores = inputs["objects.scores"][0, :4]
    pairs = list_all_pairs(4)
    predicate_scores = np.full((12, len(predicates.embeddings)), 0.01, np.float32)
    for row, predicate in enumerate(("on", "riding")):  # the pairs (0, 1) and (0, 2)
        if (column := int(predicates.output_indices[NAMES["predicates"].index(predicate)])) >= 0:
            predicate_scores[row, column] = 0.9
    triplet_scores = scores[pairs].prod(axis=1) * predicate_scores.max(axis=1)
    predictions = Predictions(
        *(np.float32(BOXES / 100), labels.clip(min=0), scores, scores, np.zeros((4, 9), "f")),
        *(pairs, predicate_scores, triplet_scores, np.eye(4, 48, dtype="f")),
        *(np.eye(12, 16, dtype="f"), np.ones(48, "f")),
    )
    return {name: array[None] for name, array in flatten_fields("final", predictions).items()}


def draw_image(index, *, has_hat):
    image = Image.new("RGB", (100, 100), (255, 255, 255 - index))
    ImageDraw.Draw(image).rectangle(BOXES[1].tolist(), "red" if has_hat else "black")
    return image


def write_dataset(directory, count, *, labels=("c1", "c2"), predicate="r1", negative_count=0):
    """Each image but the negatives has a person who wears a hat, by default in opaque names."""
    directory.mkdir()
    graph = SceneGraph(labels, BOXES[:2], [[0, 1]], [predicate])
    graphs = [graph] * count + [SceneGraph()] * negative_count
    for index in range(len(graphs)):
        draw_image(index, has_hat=True).save(directory / f"{index}.png")
    named = (graph.replace(image=f"{index}.png") for index, graph in enumerate(graphs))
    relscene.write_graphs(directory / "graphs.jsonl", named)
    return directory


@pytest.fixture(scope="module")
def base_path(tiny_networks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("few-shot")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELSCENE_PRETRAINED", str(tiny_networks))
        patch.setattr(session.InferenceSession, "load_graph", lambda self, name: None)
        patch.setattr(session.InferenceSession, "run_graph", run_fake_network)
        patch.setattr(
            session.InferenceSession,
            "extract_features",
            lambda self, name, images: {"pixels": images[0][0]},
        )
        path = save_checkpoint(directory / "base.safetensors", OPEN_VOCABULARY)
        checkpoint = read_checkpoint(path)
        vocabulary = type(checkpoint.vocabulary)(NAMES["objects"], NAMES["predicates"])
        tensors = {**checkpoint.tensors, "log_prior": np.zeros(5, np.float16)}
        write_checkpoint(path, replace(checkpoint, vocabulary=vocabulary, tensors=tensors))
        yield path


def train_model(base_path, data, **options):
    settings = {"initial_checkpoint": base_path} | options.pop("settings", {})
    return relscene.train(data, data.with_suffix(".run"), settings=settings, **EAGER, **options)


def read_scores(path):
    return json.loads(path.with_name("scores.json").read_text())


def predict_triplets(model, *, has_hat, **options):
    graph = model.predict(draw_image(99, has_hat=has_hat), **options)
    return [(graph.labels[s], name, graph.labels[o]) for s, name, o, _ in graph.relations]


@pytest.fixture(scope="module")
def fit_result(base_path):
    return train_model(base_path, write_dataset(base_path.parent / "data", 20))


def test_a_relation_of_every_training_image_is_stated_only_where_it_is_visible(fit_result):
    model = relscene.load(fit_result.path.parent, **EAGER)
    assert predict_triplets(model, has_hat=True) == [("c1", "r1", "c2")]
    assert predict_triplets(model, has_hat=False) == []
    assert predict_triplets(model, has_hat=True, threshold=0)[0] == ("c1", "r1", "c2")
    assert model.vocabulary.objects == ("c1", "c2")
    assert predict_triplets(model, has_hat=True, boxes=BOXES, labels=["c1"] * 4) == []


def test_the_run_reports_both_models_and_stores_its_threshold(fit_result):
    scores, directory = read_scores(fit_result.path), fit_result.path.parent
    assert (scores["outcome"], scores["images"]) == ("better", 20)
    assert scores["baseline"]["display"]["metrics"]["relation-recall"] == 0
    assert (fit_result.card.scores["precision"], fit_result.card.scores["recall"]) == (100, 100)
    assert relscene.load(directory, **EAGER).default_threshold == scores["display"]["threshold"]
    assert "Better than the starting model" in (directory / "scores.html").read_text()
    assert not (directory / "predictions").exists()


def test_the_model_shares_the_graphs_of_its_base(base_path, fit_result):
    base, checkpoint = read_checkpoint(base_path), read_checkpoint(fit_result.path)
    assert list_graphs(checkpoint)["sgdet"].key == base.identity != checkpoint.identity


def test_supplied_objects_and_name_lists_use_the_adapter(fit_result):
    model = relscene.load(fit_result.path, **EAGER)
    for labels in (None, ["c1", "c2", "horse", "sky"]):
        triplets = predict_triplets(model, has_hat=True, boxes=BOXES, labels=labels)
        assert triplets[0] == ("c1", "r1", "c2")
    image = draw_image(99, has_hat=True)
    assert model.predict(image, object_names=["C2"]).labels == ("C2",)
    assert model.predict(image, object_names=["horse"]).labels == ("horse",)


def test_keep_names_adds_to_the_starting_models_output(base_path, tmp_path):
    path, _ = train_model(base_path, write_dataset(tmp_path / "data", 6), keep_names=True)
    model = relscene.load(path, **EAGER)
    assert model.vocabulary.objects == (*NAMES["objects"], "c1", "c2")
    assert predict_triplets(model, has_hat=True) == [("c1", "r1", "c2"), ("c1", "riding", "horse")]
    assert predict_triplets(model, has_hat=False) == [("c1", "riding", "horse")]
    assert "Too little data" in path.with_name("scores.html").read_text()


def test_a_worse_adapter_is_reported_and_not_saved(base_path, tmp_path, monkeypatch, caplog):
    def fit_inverse(batches, *arguments):
        fitted = regression.fit_regression(batches, *arguments)
        return fitted._replace(coefficients=-fitted.coefficients, weights=-fitted.weights)

    monkeypatch.setattr("relscene.training.few_shot.fitting.fit_regression", fit_inverse)
    data = write_dataset(tmp_path / "data", 3, labels=("man", "hat"), predicate="on")
    path, card = train_model(base_path, data)
    assert "Worse than the starting model" in caplog.text and card.scores["AP"] == 100
    assert read_checkpoint(path).metadata.adapter is None
    assert predict_triplets(relscene.load(path, **EAGER), has_hat=True) == [("man", "on", "hat")]


def test_images_without_objects_are_negatives(base_path, fit_result, tmp_path):
    path, card = train_model(base_path, write_dataset(tmp_path / "data", 4, negative_count=4))
    models = (relscene.load(each, **EAGER) for each in (path, fit_result.path))
    scores = [m.predict(draw_image(99, has_hat=True)).relation_scores[0] for m in models]
    assert scores[0] < 0.6 < 0.9 < scores[1] and card.scores["precision"] == 50


def test_a_validation_set_is_the_only_one_reported(base_path, tmp_path):
    data = write_dataset(tmp_path / "data", 5)
    lines = (data / "graphs.jsonl").read_text().splitlines(keepends=True)
    (data / "graphs.jsonl").unlink()
    (data / "train.jsonl").write_text("".join(lines[:3]))
    (data / "val.jsonl").write_text("".join(lines[3:]))
    path, _ = train_model(base_path, data)
    assert path.with_name("validation.txt").read_text().split() == ["3.png", "4.png"]


def test_one_image_is_refused_before_anything_is_written(base_path, tmp_path):
    with pytest.raises(DataError, match="too little data"):
        train_model(base_path, write_dataset(tmp_path / "data", 1))
    assert not (tmp_path / "data.run").exists()


def test_a_misshapen_adapter_is_refused(fit_result, tmp_path):
    checkpoint = read_checkpoint(
        path := shutil.copy(fit_result.path, tmp_path / "model.safetensors")
    )
    tensors = {**checkpoint.tensors, "adapter.affinities": np.ones(1)}
    write_checkpoint(path, replace(checkpoint, tensors=tensors))
    with pytest.raises(ModelError, match="affinities"):
        relscene.load(path, **EAGER)


def test_a_stage_setting_selects_gradient_training_which_cannot_keep_names(tmp_path):
    assert find_unsupported_setting({"seed": 1, "regularization": 2, "hold_out": 0.2}) is None
    assert "'easg'" in find_unsupported_setting({"initial_checkpoint": "easg"})
    with pytest.raises(UsageError, match="does not take the setting 'photos'"):
        relscene.train(tmp_path, keep_names=True, settings={"photos.epochs": 30})


def test_sampled_rows_give_the_fit_of_all_rows(monkeypatch):
    rng = np.random.default_rng(0)
    values = rng.normal(-2, 1, (20_000, 1))
    batch = create_inputs([values], []), values + rng.logistic(size=values.shape) > 1
    monkeypatch.setattr(regression, "_MAX_ROW_COUNT", 4000)
    fitted = regression.fit_regression([batch], 1, regression.Prior((0.5, 0), (3, 3), 1e-6), 0)
    assert fitted.coefficients == pytest.approx([1, -1], abs=0.15)
