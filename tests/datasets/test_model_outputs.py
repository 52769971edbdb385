"""The outputs of other models: plain arrays, Scene-Graph-Benchmark's files, and pickles."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

import relscene
from relscene import SceneGraph, SearchIndex, from_arrays, read_graphs
from relscene.datasets import open_dataset, read_vocabulary
from relscene.datasets.scene_graph_benchmark import compute_resized_size
from relscene.errors import DataError, RelsceneError
from relscene.evaluation import evaluate
from relscene.formats.json_members import read_json_members

CLASSES = ["__background__", "person", "horse", "hat"]
PREDICATES = ["__background__", "ride", "wear"]
# For an image of 400 x 300, which is resized to 800 x 600. The toolkit sorts by rel_scores.
PREDICTION = {
    "bbox": [[20, 40, 200, 400], [100, 200, 800, 600], [40, 40, 100, 80]],
    "bbox_labels": [1, 2, 3],
    "bbox_scores": [1, 0.8, 0.1],
    "rel_pairs": [[0, 2], [0, 1]],
    "rel_labels": [2, 1],
    "rel_scores": [0.9, 0.5],
}
EXPECTED_BOXES = [[10, 20, 100, 200], [50, 100, 400, 300], [20, 20, 50, 40]]


def write_output(directory, predictions, files, classes=CLASSES, predicates=PREDICATES):
    info = {"idx_to_files": files, "ind_to_classes": classes, "ind_to_predicates": predicates}
    (directory / "custom_data_info.json").write_text(json.dumps(info))
    path = directory / "custom_prediction.json"
    path.write_text(json.dumps(dict(enumerate(predictions))))
    return path


@pytest.fixture
def write_sample(tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("L", (400, 300)).save(tmp_path / "images/a.jpg")
    return lambda **changes: write_output(tmp_path, [PREDICTION | changes], ["/gpu/custom/a.jpg"])


def test_boxes_are_scaled_and_triplets_ranked_by_score_product(write_sample):
    dataset = open_dataset(write_sample().parent)
    [graph] = dataset.graphs
    assert (graph.image, graph.boxes.tolist()) == ("a.jpg", EXPECTED_BOXES)
    assert graph.relations == [(0, "ride", 1, 0.4), (0, "wear", 2, pytest.approx(0.09))]
    assert dataset.vocabulary.predicates == ("ride", "wear")
    assert not dataset.problems


def test_dense_scores_add_second_predicates_without_background(write_sample):
    [graph] = open_dataset(write_sample(rel_all_scores=[[0.1, 0, 0.9], [0.3, 0.5, 0.2]])).graphs
    assert graph.predicates == ("ride", "wear", "wear")
    assert graph.relation_scores == pytest.approx([0.4, 0.16, 0.09])


def test_triplet_scores_are_not_multiplied_again(write_sample, caplog):
    path = write_sample(rel_pairs=[[0, 2]] * 100, rel_labels=[2] * 100, rel_scores=[0.05] * 100)
    assert open_dataset(path).graphs[0].relation_scores[0] == 0.05
    assert "read as triplet scores" in caplog.text


@pytest.mark.parametrize(
    ("size", "expected"),
    [((1024, 731), (840, 600)), ((1920, 1080), (999, 562)), ((333, 500), (600, 900))],
)
def test_resized_size_has_the_rounding_of_the_toolkit(size, expected):
    assert compute_resized_size(*size) == expected


def test_boxes_of_rotated_image_become_upright(write_sample, tmp_path):
    path, exif = write_sample(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("L", (400, 300)).save(tmp_path / "images/a.jpg", exif=exif)
    assert open_dataset(path).graphs[0].boxes[0].tolist() == [100, 10, 280, 100]


def test_evaluation_takes_missing_size_from_truth(tmp_path, caplog):
    path = write_output(tmp_path, [PREDICTION] * 2, ["/gpu/a.jpg", "/gpu/unscored.jpg"])
    truth = SceneGraph(CLASSES[1:], EXPECTED_BOXES, [[0, 1]], ["ride"], image="a.jpg")
    report = evaluate([truth.replace(width=400, height=300)], path, resamples=0)
    assert (report.metrics["R@20"], caplog.text) == (100, "")
    with pytest.raises(DataError, match="no recorded size and no image file"):
        evaluate([truth], path)
    assert [issue.kind for issue in open_dataset(path).problems] == ["no size"] * 2


def test_convert_and_search_find_the_image(write_sample, cli, tmp_path):
    assert cli("convert", write_sample(), tmp_path / "out.jsonl").returncode == 0
    assert [graph.image for graph in read_graphs(tmp_path / "out.jsonl")] == ["images/a.jpg"]
    with SearchIndex(tmp_path / "index.db") as index:
        index.update(write_sample())
        [hit] = index.search("person ride horse", threshold=0)
    assert hit.to_record()["image"].endswith("images/a.jpg")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bbox_labels": [1, 2, 4]}, "a.jpg: bbox_labels must be indices from 0 to 3, not 4"),
        ({"rel_pairs": [[0, 3], [0, 1]]}, "rel_pairs must be indices from 0 to 2"),
        ({"rel_labels": [1]}, "rel_labels has 1 entries, but rel_pairs has 2"),
        ({"rel_scores": [3.5, 1]}, "must be probabilities"),
        ({"rel_scores": None}, "rel_scores should be"),
        ({"rel_all_scores": [[0.5, 0.5]] * 2}, r"shape \(2, 3\)"),
        ({"bbox": [[0, 0, 1066, 800]] * 3}, "short side of 600"),
    ],
)
def test_inconsistent_prediction_is_rejected(write_sample, changes, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write_sample(**changes))


def test_missing_or_inconsistent_info_file_is_rejected(tmp_path):
    with pytest.raises(DataError, match="ind_to_classes must start with"):
        open_dataset(write_output(tmp_path, [PREDICTION], ["a.jpg"], CLASSES[1:]))
    with pytest.raises(DataError, match="image 0: is not an index of the 0 idx_to_files"):
        open_dataset(path := write_output(tmp_path, [PREDICTION], []))
    (tmp_path / "custom_data_info.json").unlink()
    with pytest.raises(DataError, match=r"needs custom_data_info\.json"):
        open_dataset(path)


@settings(max_examples=15)
@given(
    st.dictionaries(st.sampled_from("012"), st.sampled_from([{}, {"a": {"b": [1]}}]), min_size=1),
    st.sampled_from([None, 1]),
    st.integers(1, 30),
)
def test_member_reader_equals_json_and_rejects_truncation(tmp_path_factory, value, indent, count):
    path, text = tmp_path_factory.getbasetemp() / "members.json", json.dumps(value, indent=indent)
    path.write_text(text)
    assert dict(read_json_members(path)) == value
    for invalid_text in (text[:-count], text + text):
        path.write_text(invalid_text)
        with pytest.raises(DataError, match="not valid JSON"):
            list(read_json_members(path))


def test_reference_predictions_keep_their_recall(data, tmp_path):
    graphs = list(read_graphs(data / "evaluator/predictions.jsonl"))
    vocabulary = read_vocabulary(data / "vrd")
    classes = ["__background__", *vocabulary.objects]
    predicates = ["__background__", *vocabulary.predicates]
    predictions = []
    for graph in graphs:
        scale = min(600 / min(graph.width, graph.height), 1000 / max(graph.width, graph.height))
        scores = graph.relation_scores / graph.object_scores[graph.pairs].prod(axis=1)
        order = np.argsort(-scores)
        predictions.append(
            {
                "bbox": (graph.boxes * scale).tolist(),
                "bbox_labels": list(map(classes.index, graph.labels)),
                "bbox_scores": graph.object_scores.tolist(),
                "rel_pairs": graph.pairs[order].tolist(),
                "rel_labels": [predicates.index(graph.predicates[index]) for index in order],
                "rel_scores": scores[order].tolist(),
            }
        )
    files = [str(data / "vrd/sg_test_images" / graph.image) for graph in graphs]
    path = write_output(tmp_path, predictions, files, classes, predicates)
    report = evaluate(data / "evaluator/truth.jsonl", path, resamples=0)
    assert round(report.metrics["R@50"], 2) == 18.59


def test_from_arrays_converts_boxes_and_drops_background():
    graph = from_arrays(
        np.array([[0.5, 0.5, 0.2, 0.2], [0.5, 0.5, 1, 1], [0.25, 0.5, 0.5, 1]]),
        np.array([1, 0, 2]),
        [[0, 1], [0, 2], [2, 0]],
        [1, 1, 0],
        object_names={1: "person", 2: "horse"},
        predicate_names=PREDICATES,
        box_format="cxcywh",
        box_size=(1, 1),
        size=(200, 100),
    )
    boxes = [[80, 40, 120, 60], [0, 0, 100, 100]]
    assert graph == SceneGraph(CLASSES[1:3], boxes, [[0, 1]], ["ride"], width=200, height=100)
    assert from_arrays([], []) == SceneGraph()
    assert from_arrays([[1, 2, 3, 4]], ["cat"], box_format="xywh").boxes.tolist() == [[1, 2, 4, 6]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [1]}, "labels must be a list of names, unless object_names"),
        ({"labels": [-1], "object_names": CLASSES}, "labels must be indices"),
        ({"boxes": [[[0, 0, 1, 1]]]}, r"boxes must have the shape \(N, 4\)"),
        ({"pairs": [[0, 0]]}, "pairs requires predicates"),
        ({"object_scores": [float("nan")]}, "object_scores must be probabilities"),
        ({"box_size": (1, 1)}, "requires size"),
    ],
)
def test_from_arrays_names_the_invalid_parameter(arguments, message):
    with pytest.raises(RelsceneError, match=message):
        from_arrays(**{"boxes": [[0, 0, 1, 1]], "labels": ["cat"]} | arguments)


@pytest.mark.parametrize(
    ("name", "protocol"),
    [("a.pkl", 0), ("a.json", 4), ("a.jsonl", 2), ("eval_results.pytorch", None)],
)
def test_pickle_is_identified(name, protocol, tmp_path, cli):
    path, truth_path = tmp_path / name, tmp_path / "truth.jsonl"
    path.write_bytes(pickle.dumps({"predictions": []}, protocol))
    if protocol is None:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("eval_results/data.pkl", pickle.dumps([]))
    truth = SceneGraph(["cat"], [[0, 0, 9, 9]], [[0, 0]], ["on"], image="a.jpg")
    relscene.write_graphs(truth_path, [truth])
    for arguments in (
        ("convert", path, tmp_path / "out.csv"),
        ("search", tmp_path / "index.db", "--add", path),
        ("evaluate", "--truth", truth_path, "--predictions", path),
    ):
        result = cli(*arguments)
        assert result.returncode == 1
        assert ("torch.save" if protocol is None else "a Python pickle") in result.stderr
        assert "from_arrays" in result.stderr


def test_documented_from_arrays_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/other-tools.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python\n")[1].split("```")[0], {})
    [graph] = read_graphs("graphs.jsonl")
    assert graph.relations[0] == (0, "ride", 1, pytest.approx(0.9 * 0.8 * 0.7))
    assert graph.boxes[0].tolist() == [128, 48, 256, 336]
