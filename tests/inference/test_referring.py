"""Referring queries."""

import json

import numpy as np
import pytest
from PIL import Image

import relscene
from relscene.errors import UsageError
from relscene.structures import boxes as box_ops

CUP = [170, 17, 412, 305]


@pytest.fixture(scope="module")
def ssas():
    return relscene.load("ssas")


def overlaps_cup(box):
    return box_ops.iou(np.array(box), np.array(CUP)) > 0.5


@pytest.mark.parametrize(
    "query", ["A cup on the table", ("cup", "on", "table"), "mug sitting on ?", "teacup ? table"]
)
def test_query_phrasings_find_the_same_subject(model, image_path, query):
    matches = model.refer(image_path, query)
    assert matches[0].subject == "cup" and overlaps_cup(matches[0].subject_box)
    assert sorted(matches, key=lambda match: -match.score) == matches


def test_pairs_outside_the_displayed_graph_are_found(model, image_path):
    assert "under" not in model.predict(image_path).predicates
    assert overlaps_cup(model.refer(image_path, "table under cup", top=1)[0].object_box)


@pytest.mark.parametrize("query", ["person riding horse", "cup wearing table", "quasar on table"])
def test_absent_triplet_gets_no_match(model, image_path, query):
    assert model.refer(image_path, query) == []


def test_zero_threshold_locates_the_subject_without_the_object(model, image_path):
    assert overlaps_cup(model.refer(image_path, "cup next to giraffe", threshold=0)[0].subject_box)


def test_predictions_are_cached_by_pixels(model, image_path, monkeypatch):
    passes, detect = [], model._session.detect
    monkeypatch.setattr(model._session, "detect", lambda *args: passes.append(1) or detect(*args))
    pixels = np.array(Image.open(image_path).convert("RGB"))[:, ::-1].copy()
    results = model.refer_many(pixels, ["cup on table", "spoon on ?"])
    assert model.refer(pixels, "spoon on ?") == results[1] and len(passes) == 1
    pixels[:] = pixels[:, ::-1].copy()
    assert model.refer(pixels, "spoon on ?") != results[1]


def test_the_command_prints_draws_and_overwrites_nothing(cli, model, image_path, tmp_path):
    [match], output_path = model.refer(image_path, "cup on table", top=1), tmp_path / "a.png"
    command = "refer", "--model", "easg-dense", image_path
    assert cli(*command, "cup", "on", "table", "--top", 1).stdout == f"{match}\n"
    arguments = *command, "cup on table", "dog on sofa", "--json", "--draw", output_path
    first, second = map(json.loads, cli(*arguments).stdout.splitlines())
    assert first["matches"][0]["subject_box"] == list(match.subject_box) and not second["matches"]
    assert Image.open(output_path).width > 500 and "exists" in cli(*arguments).stderr
    assert cli(*command, "cup", "--top", 1).stdout.startswith("cup [")


def test_ssas_gives_maps_and_draws_its_steps(ssas, image_path, samples):
    match = ssas.refer(samples / "astronaut.png", "person wearing jacket")[0]
    assert match.subject_map.shape == (14, 14) and match.subject_map[8, 5] > 0.5
    assert match.subject_map[0, 13] < 0.5 and match.object_map[0, 13] < 0.5
    assert (
        match.steps.shape == (3, 2, 14, 14)
        and relscene.draw_attention(image_path, match).width > 1200
    )
    assert ssas.refer(image_path, "? on table")[0].subject == "?"
    assert ssas.refer(image_path, "elephant next to train") == []


def test_ssas_shifts_attention_downward_for_above(ssas, image_path):
    shifts = ssas.refer(image_path, "person above horse", threshold=0)[0].shifts
    below, above = shifts[:, 7:].sum((1, 2)), shifts[:, :7].sum((1, 2))
    assert below[0] > above[0] and below[1] < above[1]


def test_ssas_supports_only_refer(ssas, image_path):
    assert ssas.tasks == ("refer",)
    with pytest.raises(UsageError, match="only answers refer"):
        ssas.predict(image_path)


def test_evaluate_scores_a_missing_image_as_zero(cli, model, image_path, tmp_path):
    [match] = model.refer(image_path, "cup on table", top=1)
    boxes = [match.subject_box, match.object_box]
    truth = relscene.SceneGraph(["cup", "table"], boxes, [[0, 1]], ["on"], image=str(image_path))
    relscene.write_graphs(tmp_path / "a.jsonl", [truth, truth.replace(image="gone.jpg")])
    result = cli(
        "evaluate",
        "--truth",
        tmp_path / "a.jsonl",
        "--model",
        "easg-dense",
        "--task",
        "refer",
        "--json",
    )
    metrics = json.loads(result.stdout)["metrics"]
    assert result.returncode == 1 and metrics["subject-IoU"] == pytest.approx(50)


def test_closed_vocabulary_reports_substitutions_and_words_that_it_cannot_judge(model, image_path):
    queries = ["the cup", "red cup on table", "mug on table", "cup not on table", "quasar"]
    noun, colored, synonym, negated, unknown = model.refer_many(image_path, queries)
    assert overlaps_cup(noun[0].subject_box) and noun[0].object is None
    assert colored and colored.report.unknown_words == ("red",)
    assert model.refer(image_path, "person has hat").report.interpretation == "person has hat"
    assert synonym.report.substitutions["mug"][0] == "cup"
    assert (negated, negated.report.unknown_words) == ([], ("not",))
    assert (unknown, unknown.report.unknown_words) == ([], ("quasar",))
