"""The text, JSON and HTML reports."""

import base64
import io
import json
from html.parser import HTMLParser

import pytest
from evaluation.cases import RIDE, WEAR, A, B, make_prediction, make_truth, run_evaluation
from PIL import Image
from rich.cells import cell_len

from relscene.evaluation import as_html, as_text, compare
from relscene.structures.vocabulary import Vocabulary

UNSAFE_NAMES = ['<script>alert("x")</script>', '"><img src=x onerror=y>', "=SUM(A1)", "[red]骑着"]
TRUTH = make_truth(RIDE, WEAR)


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def decode_images(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        encoded = (source.removeprefix("data:image/jpeg;base64,") for source in sources)
        return [Image.open(io.BytesIO(base64.b64decode(e, validate=True))) for e in encoded]

    def list_styles(self, class_name):
        return [
            attributes["style"]
            for _, attributes in self.tags
            if attributes.get("class") == class_name
        ]


def render_page_text(result):
    return ParsedPage(as_html(result)).text


def normalize_lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.parametrize("render", [as_text, render_page_text])
def test_report_states_its_conditions(render):
    text = render(
        run_evaluation(
            TRUTH, make_prediction(RIDE), protocol="vrd", merge_duplicates=True, resamples=100
        )
    )
    assert "Relationship detection (SGDet), vrd protocol, 1 image\n" in text
    assert "one predicate per pair, after merging boxes of one label at IoU 0.7" in text
    assert "divides by the predicates present in the truth: 2" in text
    assert "95%, from 100 resamples" in text
    assert "[50.00, 50.00]" in text
    assert "The longest predicted list" in text


def test_text_table():
    vocabulary = Vocabulary([], ["ride", "wear", "on", "by"])
    result = run_evaluation(TRUTH, make_prediction(RIDE, WEAR), ks=[1, 2], vocabulary=vocabulary)
    assert {
        "Mean recall divides by the whole vocabulary: 4, 2 present",
        "With the constraint @1 @2",
        "R 50.00 100.00",
        "mR 25.00 50.00",
        "mAP 100.00",
        "wear head 1 100.00 100.00",
    } <= set(normalize_lines(as_text(result, per_predicate=True)))
    assert "Predicate " not in as_text(result)


def test_json_is_serializable_and_starts_with_fixed_keys():
    result = run_evaluation(
        TRUTH, make_prediction(RIDE), protocol="open-images", task="PredCls", resamples=100
    )
    record = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert list(record.items())[:4] == [
        ("protocol", "open-images"),
        ("task", "predcls"),
        ("images", 1),
        ("metrics", result.metrics),
    ]
    assert record["intervals"]["score"] == pytest.approx([50, 50])
    assert record["constraint"] == "2 predicates per pair"
    assert record["mean_recall"] == {"divides_by": "present", "predicates": 2}
    assert record["per_predicate"]["ride"]["R@50"] == 100


def test_comparison_shows_both_results_and_difference():
    reports = (
        run_evaluation(TRUTH, g, resamples=100)
        for g in (make_prediction(RIDE), make_prediction(image="b.jpg"))
    )
    comparison = compare(*reports)
    lines = normalize_lines(as_text(comparison, per_predicate=True))
    assert "R@50 50.00 0.00 +50.00 [+50.00, +50.00] *" in lines
    assert "ride head 1 100.00 100.00 0.00 0.00" in lines
    assert any(line.startswith("Warning: Baseline: Image names") for line in lines)
    page = ParsedPage(as_html(comparison))
    assert "[+50.00, +50.00] *" in page.text
    assert set(page.list_styles("baseline")) == {"left:0.00%"}


def test_html_charts_each_predicate():
    page = ParsedPage(as_html(run_evaluation(make_truth(RIDE, RIDE, WEAR), make_prediction(WEAR))))
    widths = [float(style[len("width:") : -1]) for style in page.list_styles("fill")]
    assert widths[-6:] == [100, 0, 0, 50, 100, 100]  # count, R and ng-R of "ride", then of "wear"


def test_error_examples_use_image_or_placeholder(tmp_path):
    Image.new("RGB", (800, 400), "#00ff00").save(tmp_path / "a.jpg")
    (tmp_path / "b.jpg").write_text("not an image")
    names = ["a.jpg", "b.jpg", "c.jpg"]
    result = run_evaluation(
        [make_truth(RIDE, image=n) for n in names], [make_prediction(WEAR, image=n) for n in names]
    )
    page = ParsedPage(as_html(result, photo=lambda graph: tmp_path / graph.image))
    is_placeholder = [p.getpixel((p.width - 1, p.height - 1))[0] > 50 for p in page.decode_images()]
    assert is_placeholder == [False] * 2 + [True] * 4
    assert page.text.count("; no image file") == 2
    assert page.text.count("person.1 riding horse.1\nboth objects detected, but not related") == 3


@pytest.fixture(scope="module")
def unsafe_report():
    objects = [(UNSAFE_NAMES[0], A), ("\x1b[2J\udcff", B)]
    true = make_truth(
        *((0, name, 1) for name in UNSAFE_NAMES), objects=objects, image=UNSAFE_NAMES[1]
    )
    unpredicted = true.replace(image="<b>\x1b[31m")
    return run_evaluation(
        [true, unpredicted], make_prediction((0, "<u>", 1), objects=objects, image=UNSAFE_NAMES[1])
    )


def test_html_escapes_names_and_loads_no_resource(unsafe_report):
    page = ParsedPage(as_html(unsafe_report).encode().decode())
    assert all(name in page.text for name in [*UNSAFE_NAMES, "<b>", "<u>"])
    assert not {tag for tag, _ in page.tags} & {"script", "link", "b", "u"}
    assert not {name for _, attributes in page.tags for name in attributes} & {"href", "onerror"}
    assert len(page.decode_images()) == 2


def test_text_escapes_control_characters(unsafe_report):
    text = as_text(unsafe_report, per_predicate=True)
    lines = [line for line in text.splitlines() if line.startswith(tuple(UNSAFE_NAMES))]
    assert len(lines) == len(UNSAFE_NAMES)
    assert len(set(map(cell_len, lines))) == 1
    assert text.replace("\n", "").isprintable()
