"""Files that relscene 8fb673f wrote give the results that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from version_1 import FIXTURE_DIRECTORY, copy_checkpoint, read_expected

import relscene
from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.formats.graph_file import to_record
from relscene.search import SearchIndex

CHECKPOINT_NAMES = sorted(
    p.name.split(".")[0] for p in (FIXTURE_DIRECTORY / "checkpoints").iterdir()
)
RUNTIME_OPTIONS = {"runtime": "torch", "precision": "fp32"}
IMAGE_PATH = FIXTURE_DIRECTORY / "images" / "astronaut.png"
BOXES, LABELS = [[5, 4, 60, 80], [20, 2, 45, 30], [30, 40, 68, 84]], ["person", "hat", "horse"]
BOX_TOLERANCE, SCORE_TOLERANCE = 0.11, 3e-4


def is_same_object(actual, expected):
    return (
        actual["label"] == expected["label"]
        and np.allclose(actual["box"], expected["box"], atol=BOX_TOLERANCE)
        and abs(actual.get("score", 1) - expected.get("score", 1)) <= SCORE_TOLERANCE
    )


def assert_same_graph(graph, expected):
    """Compare with a graph file record. Items with equal scores may come in any order."""
    actual = to_record(graph)
    assert (actual.get("width"), actual.get("height")) == (
        expected.get("width"),
        expected.get("height"),
    )
    assert len(actual["objects"]) == len(expected["objects"])
    for item in expected["objects"]:
        assert any(is_same_object(other, item) for other in actual["objects"]), item
    scores = [relation["score"] for relation in expected["relations"]]
    assert [r["score"] for r in actual["relations"]] == pytest.approx(scores, abs=SCORE_TOLERANCE)
    for relation in expected["relations"]:
        # A truncated list may end with any of several tied relations.
        is_at_cutoff = len(scores) >= 10 and relation["score"] - scores[-1] <= 1e-5
        assert is_at_cutoff or any(
            other["predicate"] == relation["predicate"]
            and abs(other["score"] - relation["score"]) <= SCORE_TOLERANCE
            and all(
                is_same_object(actual["objects"][other[role]], expected["objects"][relation[role]])
                for role in ("subject", "object")
            )
            for other in actual["relations"]
        ), relation


def assert_same_matches(matches, expected_matches):
    assert len(matches) == len(expected_matches)
    for match, expected in zip(matches, expected_matches, strict=True):
        for name, value in expected.items():
            if isinstance(value, str):
                assert getattr(match, name) == value
            else:
                tolerance = BOX_TOLERANCE if name.endswith("_box") else 1e-3
                np.testing.assert_allclose(getattr(match, name), value, atol=tolerance)


def assert_same_hits(index, expected_hits):
    for query, expected in expected_hits.items():
        hits = index.search(query)
        assert [(Path(hit.image).name, hit.source.name) for hit in hits] == [
            (hit["image"], hit["source"]) for hit in expected
        ]
        for hit, expected_hit in zip(hits, expected, strict=True):
            assert hit.score == pytest.approx(expected_hit["score"], abs=SCORE_TOLERANCE)
            assert_same_graph(hit.graph, expected_hit["graph"])


@pytest.fixture
def user_directory(tmp_path, monkeypatch):
    """A copy of the fixtures, as the working directory."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy"))


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_checkpoint_gives_recorded_results(name, tmp_path):
    path, expected = copy_checkpoint(name, tmp_path), read_expected(name)
    assert read_checkpoint(path).identity == expected["identity"]
    model = relscene.load(path, logit_adjust=0, **RUNTIME_OPTIONS)
    assert (list(model.tasks), list(model.stages)) == (expected["tasks"], expected["stages"])
    for image_name, stage_graphs in expected.get("stage_graphs", {}).items():
        image_path = IMAGE_PATH.with_name(image_name)
        graphs = model.predict_stages(image_path, top=30, threshold=0, predicates_per_pair=2)
        for stage, expected_graph in stage_graphs.items():
            assert_same_graph(graphs[stage], expected_graph)
    for key, options in {
        "default_graph": {},
        "sgcls_graph": {"boxes": BOXES, "top": 10, "threshold": 0},
        "predcls_graph": {"boxes": BOXES, "labels": LABELS, "top": 10, "threshold": 0},
    }.items():
        if key in expected:
            assert_same_graph(model.predict(IMAGE_PATH, **options), expected[key])
    if "features" in expected:
        features = model.features(IMAGE_PATH, top=5, threshold=0)
        for key in ("objects", "relations"):
            np.testing.assert_allclose(
                getattr(features, key), expected["features"][key], atol=2e-3, rtol=1e-3
            )
    for query, expected_matches in expected["matches"].items():
        assert_same_matches(model.refer(IMAGE_PATH, query, top=2, threshold=0), expected_matches)


@pytest.mark.parametrize("name", ["dense-freq", "proposal-rrm", "proposal-sgtr"])
def test_logit_adjustment_gives_recorded_graph(name, tmp_path):
    model = relscene.load(copy_checkpoint(name, tmp_path), logit_adjust=0.5, **RUNTIME_OPTIONS)
    graph = model.predict(IMAGE_PATH, top=10, threshold=0)
    assert_same_graph(graph, read_expected(name)["logit_adjusted_graph"])


def test_former_default_model_keeps_its_identity():
    identity = read_checkpoint(find_checkpoint("easg-dense")).identity
    assert identity == read_expected("shipped")["easg"]


@pytest.mark.usefixtures("user_directory")
@pytest.mark.parametrize("filename", read_expected("resume"))
def test_graph_file_resumes_without_predicting_again(filename, cli):
    # A changed label survives only if its line is not predicted again.
    path = Path(filename)
    edited = path.read_text().replace('"label":"', '"label":"edited ')
    path.write_text(edited)
    arguments = [*read_expected("resume")[filename], "--runtime", "torch", "--precision", "fp32"]
    result = cli("predict", "images", "--out", filename, *arguments)
    assert result.returncode == 0, result.stderr
    *kept_lines, added_line = path.read_text().splitlines()
    assert kept_lines == edited.splitlines()
    added = json.loads(added_line)
    assert added["image"] == "images/cat.png"
    assert added["made_by"] == json.loads(kept_lines[0])["made_by"]


@pytest.mark.usefixtures("user_directory")
def test_index_gives_recorded_hits_before_and_after_an_update():
    expected = read_expected("search")
    with SearchIndex("index.db") as index:
        assert_same_hits(index, expected["hits"])
        changes = index.update(
            "images", model="checkpoints/dense-easg.safetensors", **RUNTIME_OPTIONS
        )
        assert str(changes) == "1 added, 0 changed, 0 removed, 2 unchanged"
        assert_same_hits(index, expected["hits_after_update"])
