import io
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from evaluation.cases import NEAR, RIDE, WEAR, make_prediction, make_truth
from fake_model import install_model
from PIL import ExifTags, Image

from relscene.formats.graph_file import read_graphs, write_graphs
from relscene.formats.image import load_image
from relscene.inference.backends import RuntimeOptions

FILE_ARGUMENTS = ("evaluate", "--truth", "truth.jsonl", "--predictions", "predictions.jsonl")
MODEL_ARGUMENTS = (
    "evaluate",
    "--truth",
    "truth.jsonl",
    "--model",
    "easg-dense",
    "--images",
    "images",
)
TRUTH = [
    make_truth(RIDE, (0, "on", 1)),
    make_truth(WEAR, image="b.jpg"),
    make_truth(image="bare.jpg"),
]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graphs("truth.jsonl", TRUTH)
    write_graphs(
        "predictions.jsonl", [make_prediction(RIDE), make_prediction(NEAR, WEAR, image="b.jpg")]
    )
    Path("images").mkdir()
    for name in ("a.jpg", "b.jpg"):
        Image.new("RGB", (800, 200)).save(f"images/{name}")


@pytest.fixture
def fake_model(monkeypatch):
    """A model with a constant output that records its load arguments and inputs."""

    def rank(path, **inputs):
        model.calls.append(inputs)
        image = load_image(path)
        return make_prediction(RIDE, WEAR, image=str(path), width=image.width, height=image.height)

    def rank_and_predict(image, *, threshold, **inputs):
        graph = rank(image, **inputs)
        return graph, graph.keep_relations([0] if threshold < 0.9 else [])

    model = SimpleNamespace(
        rank_and_predict=rank_and_predict, default_threshold=0.4, calls=[], spec=None
    )
    return install_model(monkeypatch, model)


@pytest.fixture
def evaluate_json(cli):
    def run_command(*arguments):
        result = cli(*arguments, "--json", "--resamples", 100)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run_command


def test_text_report_goes_to_stdout(cli):
    result = cli(*FILE_ARGUMENTS, "--per-predicate")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("SGDet, vg protocol, 2 images\n")
    assert "75.00 [50.00, 100.00]" in result.stdout
    assert "\nride " in result.stdout


def test_json_is_the_only_stdout(cli):
    result = cli(
        *FILE_ARGUMENTS, "--json", "--protocol", "vrd", "--task", "sgcls", "--k", 1, "--k", 7
    )
    record = json.loads(result.stdout)
    assert (record["protocol"], record["task"], record["images"]) == ("vrd", "sgcls", 2)
    assert (record["metrics"]["R@1"], record["metrics"]["R@7"]) == pytest.approx((100 / 3, 200 / 3))
    assert f"warning: {record['warnings'][0]}" in result.stderr


def test_list_file_options(evaluate_json):
    Path("names.txt").write_text("ride\non\nwear\nunder\n")
    Path("only.txt").write_text("a.jpg\n")
    Path("unseen.json").write_text('[["person", "on", "horse"]]')
    Path("groups.json").write_text('{"head": ["on"], "tail": ["ride", "wear"]}')
    write_graphs("train.jsonl", [make_truth(RIDE)])
    assert evaluate_json(*FILE_ARGUMENTS)["metrics"]["mR@50"] == pytest.approx(200 / 3)
    assert evaluate_json(*FILE_ARGUMENTS, "--vocabulary", "names.txt")["metrics"]["mR@50"] == 50
    assert evaluate_json(*FILE_ARGUMENTS, "--seen", "train.jsonl")["metrics"]["zR@50"] == 50
    assert evaluate_json(*FILE_ARGUMENTS, "--unseen", "unseen.json")["metrics"]["zR@50"] == 0
    assert evaluate_json(*FILE_ARGUMENTS, "--groups", "groups.json")["metrics"]["tail-mR@50"] == 100
    assert evaluate_json(*FILE_ARGUMENTS, "--only", "only.txt")["images"] == 1
    assert evaluate_json(*FILE_ARGUMENTS, "--merge-duplicates")["merge_duplicates"] is True


def test_dataset_provides_vocabulary_and_training_split(evaluate_json):
    def make_relation(predicate):
        person, horse = [10, 109, 0, 99], [10, 109, 200, 299]
        endpoints = {
            "subject": {"category": 0, "bbox": person},
            "object": {"category": 1, "bbox": horse},
        }
        return endpoints | {"predicate": predicate}

    Path("vrd").mkdir()
    for name, content in {
        "objects": ["person", "horse"],
        "predicates": ["on", "ride", "by", "under"],
        "annotations_train": {"t.jpg": [make_relation(0)]},
        "annotations_test": {"a.jpg": [make_relation(0), make_relation(1)]},
    }.items():
        Path(f"vrd/{name}.json").write_text(json.dumps(content))
    command = (
        "evaluate",
        "--truth",
        "vrd",
        "--split",
        "test",
        *FILE_ARGUMENTS[3:],
        "--seen",
        "vrd",
    )
    record = evaluate_json(*command)
    assert record["mean_recall"] == {"divides_by": "vocabulary", "predicates": 4}
    assert [record["metrics"][name] for name in ("R@50", "mR@50", "zR@50")] == [50, 25, 100]
    assert evaluate_json(*command, "--seen-split", "test")["zero_shot_relations"] == 0


def test_baseline_comparison(evaluate_json):
    write_graphs("old.jsonl.gz", [make_prediction(RIDE)])
    record = evaluate_json(*FILE_ARGUMENTS, "--baseline", "old.jsonl.gz")
    assert (record["metrics"]["R@50"], record["baseline"]["metrics"]["R@50"]) == (75, 25)
    assert record["difference"]["metrics"]["R@50"] == 50
    assert record["difference"]["intervals"]["R@50"] == [0, 100]


def test_html_report_embeds_images(evaluate_json):
    assert (
        evaluate_json(*FILE_ARGUMENTS, "--images", "images", "--html", "out/report.html")["images"]
        == 2
    )
    page = Path("out/report.html").read_text("utf-8")
    assert page.count("<img ") == 2
    assert "no image file" not in page


def test_metrics_are_printed_if_html_write_fails(cli):
    result = cli(*FILE_ARGUMENTS, "--html", "truth.jsonl/report.html")
    assert result.returncode == 1
    assert "75.00" in result.stdout


def test_model_is_loaded_with_runtime_options(evaluate_json, fake_model):
    options = ("--device", "cpu", "--runtime", "torch", "--precision", "fp32", "--threads", 1)
    assert evaluate_json(*MODEL_ARGUMENTS, *options, "--logit-adjust", 0.5)["metrics"]["R@50"] == 75
    assert fake_model.spec.runtime_options == RuntimeOptions("cpu", "torch", "fp32", 1)
    assert fake_model.spec.model_options == {"logit_adjust": 0.5}


def test_open_vocabulary_model_predicts_truth_names_unless_given(evaluate_json, fake_model):
    arguments = *MODEL_ARGUMENTS, "--model", "default"
    evaluate_json(*arguments)
    assert fake_model.spec.model_options == {
        "object_names": tuple(sorted(set(TRUTH[0].labels))),
        "predicate_names": ("on", "ride", "wear"),
    }
    attributes = [["red"]] * len(TRUTH[0].labels)
    write_graphs("truth.jsonl", [TRUTH[0].replace(attributes=attributes)])
    evaluate_json(*arguments, "--object-names", "Rider")
    assert fake_model.spec.model_options == {
        "object_names": ("Rider",),
        "predicate_names": ("on", "ride"),
        "attribute_names": ("red",),
    }


@pytest.mark.parametrize(
    ("task", "count"), [("sgdet", 0), ("phrase", 0), ("sgcls", 1), ("predcls", 2), ("predicate", 3)]
)
def test_model_receives_only_task_inputs(evaluate_json, fake_model, task, count):
    evaluate_json(*MODEL_ARGUMENTS, "--task", task)
    all_inputs = {
        "boxes": TRUTH[0].boxes.tolist(),
        "labels": list(TRUTH[0].labels),
        "pairs": [[0, 1]],
    }
    inputs = {k: list(v) if k == "labels" else v.tolist() for k, v in fake_model.calls[0].items()}
    assert inputs == dict(list(all_inputs.items())[:count])
    assert len(fake_model.calls) == 2


def test_saved_predictions_reproduce_metrics(evaluate_json, fake_model):
    first = evaluate_json(*MODEL_ARGUMENTS, "--save", "run/saved.jsonl")
    second = evaluate_json(*FILE_ARGUMENTS[:4], "run/saved.jsonl")
    assert second.pop("display")["rule"] != first.pop("display")["rule"]
    assert second == first
    assert all(Path("run", graph.image).is_file() for graph in read_graphs("run/saved.jsonl"))


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_text("damaged")])
def test_unreadable_image_counts_as_zero_and_exits_1(cli, fake_model, corrupt_file):
    corrupt_file(Path("images/a.jpg"))
    result = cli(*MODEL_ARGUMENTS, "--json")
    record = json.loads(result.stdout)
    assert (result.returncode, record["images"], record["metrics"]["R@50"]) == (1, 2, 50)
    assert record["missing_predictions"] == ["a.jpg"]
    assert str(Path("images/a.jpg")) in result.stderr


def test_model_is_not_loaded_without_images(cli, fake_model):
    result = cli(*MODEL_ARGUMENTS[:-2])
    assert (result.returncode, result.stdout, fake_model.spec) == (1, "", None)
    assert "pass their directory with --images" in result.stderr


def test_supplied_boxes_are_rescaled_to_the_image_file(evaluate_json, fake_model):
    write_graphs("truth.jsonl", [make_truth(RIDE, width=1600, height=400)])
    record = evaluate_json(*MODEL_ARGUMENTS, "--task", "sgcls")
    assert fake_model.calls[0]["boxes"].tolist() == (TRUTH[0].boxes / 2).tolist()
    assert "a.jpg (800x200, not 1600x400)" in record["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (FILE_ARGUMENTS[:3], "either --predictions FILE or --model M"),
        ((*FILE_ARGUMENTS, "--model", "fake"), "either --predictions FILE or --model M"),
        ((*FILE_ARGUMENTS, "--logit-adjust", 1), "requires --model"),
        ((*FILE_ARGUMENTS, "--save", "new.jsonl"), "requires --model"),
        ((*FILE_ARGUMENTS, "--seen-split", "train"), "requires --seen"),
        ((*FILE_ARGUMENTS, "--html", "truth.jsonl"), "ends in .html"),
        ((*MODEL_ARGUMENTS, "--save", "predictions.jsonl"), "--overwrite"),
        ((*MODEL_ARGUMENTS, "--save", "truth.jsonl", "--overwrite"), "is an input"),
        ((*MODEL_ARGUMENTS, "--save", "new.csv"), "ends in .jsonl"),
        ((*MODEL_ARGUMENTS, "--protocol", "coco"), "choose from vg, vrd, open-images"),
    ],
)
def test_usage_errors_exit_2_before_loading(cli, fake_model, arguments, message):
    result = cli(*arguments)
    assert (result.returncode, result.stdout, fake_model.spec) == (2, "", None)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "predictions.jsonl: "),
        ('{"image": "a.jpg", "objects": []}\n{"image": ', "predictions.jsonl, line 2"),
        ('{"image": "a.jpg", "objects": []}\n' * 2, "predictions.jsonl, entry 2: a.jpg is"),
    ],
)
def test_malformed_file_exits_1_with_location(cli, content, message):
    Path("predictions.jsonl").unlink()
    if content:
        Path("predictions.jsonl").write_text(content)
    result = cli(*FILE_ARGUMENTS)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_html_report_is_replaced_only_with_overwrite(cli):
    Path("report.html").write_text("earlier")
    assert cli(*FILE_ARGUMENTS, "--html", "report.html").returncode == 2
    assert Path("report.html").read_text() == "earlier"
    assert cli(*FILE_ARGUMENTS, "--html", "report.html", "--overwrite").returncode == 0
    assert "SGDet" in Path("report.html").read_text("utf-8")


def test_html_report_contains_no_absolute_path(evaluate_json, fake_model, tmp_path):
    evaluate_json(*MODEL_ARGUMENTS, "--html", "report.html")
    page = Path("report.html").read_text("utf-8")
    assert "a.jpg" in page and tmp_path.name not in page


@pytest.mark.parametrize("name", ["predictions.csv", "predictions.json", "predictions.txt"])
def test_predictions_in_other_formats(cli, evaluate_json, name):
    if name.endswith(".txt"):
        Path(name).write_bytes(Path("predictions.jsonl").read_bytes())
    else:
        assert cli("convert", "predictions.jsonl", name).returncode == 0
    assert evaluate_json(*FILE_ARGUMENTS[:4], name, "--k", 1)["metrics"]["R@1"] == 25


def test_ignore_directories_option(evaluate_json):
    write_graphs("truth.jsonl", [make_truth(RIDE, image="day/a.jpg")])
    write_graphs("predictions.jsonl", [make_prediction(RIDE, image="night/a.jpg")])
    assert evaluate_json(*FILE_ARGUMENTS)["metrics"]["R@50"] == 0
    assert evaluate_json(*FILE_ARGUMENTS, "--ignore-directories")["metrics"]["R@50"] == 100


def test_true_size_is_read_from_the_image_file(evaluate_json):
    predicted = make_prediction(RIDE, width=800, height=200).rescale(200, 50)
    write_graphs("predictions.jsonl", [predicted])
    assert evaluate_json(*FILE_ARGUMENTS, "--images", "images")["metrics"]["R@50"] == 25


def test_names_are_printed_under_a_legacy_code_page(cli, monkeypatch):
    write_graphs("truth.jsonl", [make_truth((0, "骑", 1))])
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli(*FILE_ARGUMENTS, "--per-predicate", "--resamples", 0).returncode == 0
    stdout.seek(0)
    assert r"\u9a91" in stdout.read()


def test_box_frame_applies_to_the_truth(evaluate_json):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3  # rotated by 180 degrees
    Image.new("RGB", (800, 200)).save("images/a.jpg", exif=exif)
    write_graphs("truth.jsonl", [make_truth(RIDE)])
    arguments = *FILE_ARGUMENTS, "--images", "images", "--box-frame"
    assert evaluate_json(*arguments, "upright")["metrics"]["R@50"] == 100
    assert evaluate_json(*arguments, "stored")["metrics"]["R@50"] == 0


@pytest.mark.parametrize(
    ("options", "threshold", "count"), [((), 0.4, 2), (("--threshold", 1), 1, 0)]
)
def test_precision_is_that_of_the_models_output(
    evaluate_json, fake_model, options, threshold, count
):
    display = evaluate_json(*MODEL_ARGUMENTS, *options)["display"]
    assert (display["threshold"], display["relations"]) == (threshold, count)
