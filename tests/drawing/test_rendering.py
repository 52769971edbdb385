import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageColor

from relscene.drawing.canvas import Canvas
from relscene.drawing.legend import PALETTE
from relscene.drawing.matches import draw_matches
from relscene.drawing.rendering import draw, draw_boxes
from relscene.errors import ImageError, UsageError
from relscene.structures.graph import SceneGraph
from relscene.structures.matches import Match

GRAY = "#303030"
IMAGE = Image.new("RGB", (400, 300), GRAY)
RIDER = SceneGraph(
    ["person", "horse"], [[40, 60, 160, 200], [200, 100, 380, 280]], [(0, 1)], ["ride"]
)


def find_color_bbox(output, color):
    """Return the bounding box of the pixels of ``color``."""
    return Image.fromarray((np.asarray(output) == ImageColor.getrgb(color)).all(2)).getbbox()


def make_random_graph(object_count, relation_count):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 200, (object_count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0, 100, (object_count, 2))])
    pairs = rng.integers(0, object_count, (relation_count, 2))
    return SceneGraph(["cup"] * object_count, boxes, pairs, ["on"] * relation_count)


@pytest.fixture
def drawn_texts(monkeypatch):
    """The list of all strings drawn on a canvas."""
    texts, draw_text = [], Canvas.draw_text

    def record_text(self, center, text, *arguments, **options):
        texts.append(text)
        draw_text(self, center, text, *arguments, **options)

    monkeypatch.setattr(Canvas, "draw_text", record_text)
    return texts


def test_boxes_and_nodes_share_names_and_colors(drawn_texts):
    output = draw(IMAGE, RIDER)
    assert sorted(filter(None, drawn_texts)) == [
        "horse.1",
        "horse.1",
        "person.1",
        "person.1",
        "riding",
    ]
    split = find_color_bbox(output, GRAY)[2]
    for part in ((0, 0, split, output.height), (split, 0, *output.size)):
        person, horse = (find_color_bbox(output.crop(part), color) for color in PALETTE[:2])
        assert person[0] < horse[0]


def test_drawing_is_deterministic_and_does_not_modify_input():
    assert draw(IMAGE, make_random_graph(12, 15)) == draw(
        np.asarray(IMAGE), make_random_graph(12, 15)
    )
    assert IMAGE.getcolors() == [(400 * 300, ImageColor.getrgb(GRAY))]


def test_box_position():
    output = draw_boxes(IMAGE, RIDER, size=800)
    assert output.size == (800, 600)
    left, _, right, bottom = find_color_bbox(output, PALETTE[1])
    assert (left, right, bottom) == (400, 760, 560)


def test_recorded_size_scales_boxes_to_resized_image():
    sized = RIDER.replace(width=400, height=300)
    assert draw_boxes(IMAGE.reduce(4), sized) == draw_boxes(IMAGE, RIDER)


def test_boxes_are_in_upright_pixels():
    exif, stored = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (1200, 1600), GRAY).save(stored, "JPEG", exif=exif)
    large = RIDER.replace(boxes=RIDER.boxes * 4)
    assert draw_boxes(stored.getvalue(), large, size=200) == draw_boxes(IMAGE, RIDER, size=200)


def test_coincident_boxes_are_both_visible():
    output = draw_boxes(IMAGE, RIDER.replace(boxes=[[100, 50, 300, 250]] * 2), size=400)
    scanline = output.crop((0, 150, 400, 151))
    assert find_color_bbox(scanline, PALETTE[0])[0] < find_color_bbox(scanline, PALETTE[1])[0]


def test_empty_and_out_of_bounds_boxes_keep_labels(drawn_texts):
    draw_boxes(IMAGE, RIDER.replace(boxes=[[9, 9, 9, 9], [-1e12, 900, 1e12, 1e30]]))
    assert sorted(drawn_texts) == ["horse.1", "person.1"]


@pytest.mark.parametrize(
    ("graph", "note"),
    [
        (SceneGraph(), "No objects or relations"),
        (make_random_graph(1, 0), "No relations"),
        (make_random_graph(300, 0), "No relations. Showing 40 of 300 objects"),
        (
            make_random_graph(300, 100).replace(pairs=[(0, i) for i in range(1, 101)]),
            "Showing 30 of 100 relations and 31 of 300 objects",
        ),
    ],
)
def test_note_reports_omitted_items(drawn_texts, graph, note):
    assert max(draw(IMAGE, graph).size) < 2500
    assert note in drawn_texts


def test_draw_boxes_reports_omitted_objects(drawn_texts):
    draw_boxes(IMAGE, make_random_graph(300, 0))
    assert drawn_texts[-1] == "Showing 40 of 300 objects"
    assert len(drawn_texts) == 41


def test_all_predicates_of_a_pair_are_listed(drawn_texts):
    draw(IMAGE, RIDER.replace(pairs=[(0, 1), (0, 1)], predicates=["ride", "on the top of"]))
    assert {"riding,", "on top of"} <= set(drawn_texts)


def test_long_labels_are_truncated(drawn_texts):
    graph = RIDER.replace(labels=["<script>", "长" * 10_000], predicates=["very\n" * 10_000])
    assert draw(IMAGE, graph).width < 2000
    assert drawn_texts.count("<script>.1") == 2


@pytest.mark.parametrize("size", [(1, 1), (9000, 300), (5000, 1), (1, 5000)])
def test_extreme_aspect_ratios_keep_labels(drawn_texts, size):
    output = draw(Image.new("RGB", size, GRAY), RIDER.replace(width=400, height=300))
    assert max(output.size) < 1600
    assert drawn_texts.count("horse.1") == 2


def test_panorama_is_above_diagram():
    output = draw(IMAGE.resize((1500, 300)), RIDER)
    left, _, right, bottom = find_color_bbox(output, GRAY)
    assert right - left == 1500
    assert find_color_bbox(output.crop((0, bottom, *output.size)), PALETTE[1])


def test_invalid_input_is_rejected(tmp_path):
    with pytest.raises(ImageError, match=r"missing\.jpg"):
        draw(tmp_path / "missing.jpg", RIDER)
    with pytest.raises(UsageError, match="size must be a positive"):
        draw_boxes(IMAGE, RIDER, size=0)


def test_attributes_are_drawn_with_a_count_of_omitted_ones(drawn_texts):
    graph = RIDER.replace(attributes=[["young", "smiling"], ["tall", "brown", "wet", "old", "shy"]])
    for draw_function in (draw, draw_boxes):
        drawn_texts.clear()
        draw_function(IMAGE, graph)
        assert "young, smiling person.1" in drawn_texts
        assert "tall, brown, wet, (+2 more) horse.1" in drawn_texts
    draw_boxes(IMAGE, graph, size=120)
    assert drawn_texts[-2:] == ["person.1", "horse.1"]


def test_draw_matches_reports_omitted_matches(drawn_texts, monkeypatch):
    monkeypatch.setattr("relscene.drawing.matches.MAX_MATCHES", 2)
    draw_matches(IMAGE, [Match("person", "ride", "horse", *map(tuple, RIDER.boxes), 0.5)] * 3)
    assert "Showing 2 of 3 matches" in drawn_texts
