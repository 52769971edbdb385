import json

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from relscene.datasets import open_dataset, stream_graphs
from relscene.errors import DataError, UsageError
from relscene.formats.coco_file import write_coco
from relscene.formats.csv_file import write_csv
from relscene.formats.graph_file import read_graphs, write_graphs
from relscene.structures.graph import SceneGraph

STORED_SIZE, STORED_BOX = (40, 20), (4, 2, 10, 12)


def write_image(path, orientation):
    """Write a white rectangle on black, and return its box on the upright image."""
    image, exif = Image.new("L", STORED_SIZE), Image.Exif()
    image.paste(255, STORED_BOX)
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif)
    with Image.open(path) as saved:
        return ImageOps.exif_transpose(saved).getbbox()


def build_graph(box=STORED_BOX, size=STORED_SIZE, image="a.png"):
    return SceneGraph(["card"], [box], image=image, width=size[0], height=size[1])


def write_third_party_coco(path, graphs):
    write_coco(path, graphs)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"info": {}}))
    return path


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [STORED_SIZE, (None, None)])
def test_stored_frame_matches_the_transposed_pixels(tmp_path, orientation, size):
    expected = write_image(tmp_path / "a.png", orientation)
    write_csv(tmp_path / "a.csv", [build_graph(size=size)])
    assert open_dataset(tmp_path, box_frame="stored").graphs[0].objects[0].box == expected


@pytest.mark.parametrize("scale", [1, 3])
def test_recorded_size_determines_the_frame(tmp_path, scale):
    upright_box = write_image(tmp_path / "a.png", 6)
    expected = build_graph(np.multiply(upright_box, scale), (20 * scale, 40 * scale))
    for graph in (build_graph(np.multiply(STORED_BOX, scale), (40 * scale, 20 * scale)), expected):
        path = write_third_party_coco(tmp_path / "a.json", [graph])
        assert open_dataset(path).graphs == [expected]


def test_ambiguous_frame_requires_the_option(tmp_path, cli):
    upright_box = write_image(tmp_path / "a.png", 3)
    path = write_third_party_coco(tmp_path / "a.json", [build_graph()])
    with pytest.raises(DataError, match=r"a\.png: has EXIF orientation 3.*--box-frame"):
        open_dataset(path)
    with pytest.raises(UsageError, match="box_frame must be"):
        open_dataset(path, box_frame="rotated")
    for frame, expected in (("stored", upright_box), ("upright", STORED_BOX)):
        cli("convert", path, tmp_path / f"{frame}.jsonl", "--box-frame", frame)
        assert list(read_graphs(tmp_path / f"{frame}.jsonl")) == [build_graph(expected)]


def test_other_images_resolve_an_ambiguous_frame(tmp_path):
    expected = [write_image(tmp_path / "a.png", 3), write_image(tmp_path / "b.png", 8)]
    path = write_third_party_coco(tmp_path / "a.json", [build_graph(), build_graph(image="b.png")])
    assert [graph.objects[0].box for graph in open_dataset(path).graphs] == expected


@pytest.mark.parametrize(
    ("write", "name"), [(write_graphs, "a.jsonl"), (write_csv, "a.csv"), (write_coco, "a.json")]
)
class TestOwnFormats:
    def test_boxes_stay_upright(self, tmp_path, write, name):
        write_image(tmp_path / "a.png", 3)
        write(tmp_path / name, [build_graph()])
        assert open_dataset(tmp_path / name).graphs == [build_graph()]

    def test_normalized_boxes_are_reported_anywhere(self, tmp_path, caplog, write, name):
        graphs = [build_graph(image=f"{index}.png") for index in range(60)]
        graphs.append(build_graph((0, 0, 0.5, 0.5), (1, 1), "pixel.png"))
        graphs.append(build_graph((0.25, 0.25, 0.5, 1), image="last.png"))
        write(tmp_path / name, graphs)
        assert list(stream_graphs(tmp_path / name)) == graphs
        [message] = caplog.messages
        assert "last.png" in message
        assert "not fractions (box units: 1 in total)" in message
