"""Labeling a directory through the page's routes."""

import io
import os
import shutil
import time

import pytest
from PIL import Image

from relscene import read_graphs
from relscene.datasets import open_dataset
from relscene.errors import UsageError
from relscene.formats.image import load_image

EMPTY_GRAPH = {"objects": [], "relations": []}
# The fake model's scores are proportional to the image's width.
WIDTHS = {"a.png": 403, "b.png": 401, "c.png": 404, "sub/d.png": 402}


class LabelingClient:
    """Sends the requests of one browser tab."""

    def __init__(self, client):
        self.client, self.image = client, {}

    def post_json(self, path, **body):
        return self.client.post(f"/page/labeling/{path}", json=body)

    def open_image(self, **navigation):
        response = self.post_json("navigation", **{"key": self.image.get("key")} | navigation)
        image = response.raise_for_status().json()
        self.image = image or self.image
        return image and image["name"]

    def save_graph(self, graph=None, expected_revision=""):
        return self.post_json(
            f"images/{self.image['key']}/graph",
            graph=graph or self.image["draft"],
            image_id=self.image["preview"]["id"],
            expected_revision=expected_revision,
        )

    def get_progress(self):
        return self.client.get("/page/labeling/progress").json()

    def get_counts(self):
        return {status: n for status, n in self.get_progress()["counts"].items() if n}

    def wait_until_ranked(self):
        deadline = time.monotonic() + 60
        while self.get_progress()["isRanking"]:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return self


def encode_image(width):
    Image.new("L", (width, 300)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "images/sub").mkdir(parents=True)
    for name, width in WIDTHS.items():
        (tmp_path / "images" / name).write_bytes(encode_image(width))
    return tmp_path / "images"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "labels"


@pytest.fixture
def start_labeling(create_client, fake_models, image_directory, output_directory):
    predict_graph = fake_models.plain.predict

    def predict_with_scaled_scores(image, **options):
        graph = predict_graph(image, **options)
        return graph.replace(object_scores=graph.object_scores * graph.width / 1000)

    def create_labeling_client(**settings):
        paths = {"labeling_directory": image_directory, "corrections_directory": output_directory}
        return LabelingClient(create_client(**paths | settings))

    fake_models.plain.predict = predict_with_scaled_scores
    return create_labeling_client


def test_images_are_ordered_by_uncertainty_and_keep_their_positions(start_labeling):
    client = start_labeling().wait_until_ranked()
    expected_names = sorted(WIDTHS, key=WIDTHS.get)
    assert [client.open_image() for _ in range(5)] == [*expected_names, None]
    assert client.open_image(status="pending") == expected_names[0]  # wraps around
    assert client.open_image(step=-1) is None
    assert client.open_image(order="name") == expected_names[1]
    assert client.open_image(step=-1) == expected_names[0]


def test_empty_draft_is_ranked_by_its_best_rejected_detection(
    start_labeling, fake_models, rider_graph
):
    def predict_empty_graph(image, threshold=None, **_):
        graph = rider_graph.replace(object_scores=[load_image(image).width / 1000, 0.1, 0.1])
        return graph if threshold == 0 else graph.keep_objects([])

    fake_models.plain.predict = predict_empty_graph
    client = start_labeling().wait_until_ranked()
    assert [client.open_image() for _ in WIDTHS] == sorted(WIDTHS, key=WIDTHS.get, reverse=True)


def test_requests_do_not_wait_for_the_ranking(start_labeling, fake_models):
    labeled_client = start_labeling()
    labeled_name = labeled_client.open_image()
    labeled_client.wait_until_ranked().save_graph().raise_for_status()
    fake_models.plain.called.clear()
    fake_models.plain.unblocked.clear()
    try:
        client = start_labeling(queue_capacity=1)
        assert fake_models.plain.called.wait(60)
        assert client.open_image(status="labeled") == labeled_name
        progress = client.get_progress()
        assert (progress["isRanking"], progress["rankedCount"]) == (True, 0)
    finally:
        fake_models.plain.unblocked.set()
    assert client.open_image() in WIDTHS.keys() - {labeled_name}


def test_progress_survives_a_restart_and_the_output_is_a_data_set(
    start_labeling, image_directory, output_directory, caplog
):
    client = start_labeling()
    for graph in (None, EMPTY_GRAPH):
        client.open_image(order="name")
        client.save_graph(graph).raise_for_status()
    assert client.open_image(order="name") == "c.png"
    client.image["draft"]["objects"][1]["label"] = "mule"
    client.post_json(f"images/{client.image['key']}/skip", draft=client.image["draft"])
    client.wait_until_ranked()
    with (output_directory / ".progress.jsonl").open("a") as file:
        file.write('\n{"directory":"../ima')

    client = start_labeling()
    assert "is malformed and is ignored" in caplog.text
    assert client.get_counts() == {"labeled": 2, "skipped": 1, "pending": 1}
    assert client.open_image(status="pending") == "sub/d.png"
    assert client.open_image(step=-1) == "c.png"
    assert client.image["draft"]["objects"][1]["label"] == "mule"
    assert start_labeling().open_image(status="pending") == "sub/d.png"

    dataset = open_dataset(output_directory)
    assert [len(graph.labels) for graph in dataset.graphs] == [3, 0]
    assert dataset.graphs[0].attributes[1] == ("brown", "tall")
    assert dataset.photo(dataset.graphs[1]).read_bytes() == (image_directory / "b.png").read_bytes()


def test_status_follows_the_content(start_labeling, image_directory, output_directory, tmp_path):
    shutil.copy(image_directory / "a.png", image_directory / "copy.png")
    client = start_labeling().wait_until_ranked()
    client.open_image(order="name")
    client.save_graph().raise_for_status()
    assert client.get_counts() == {"labeled": 2, "pending": 3}
    assert client.save_graph(EMPTY_GRAPH).status_code == 409

    (image_directory / "a.png").write_bytes(encode_image(900))
    assert start_labeling().wait_until_ranked().get_counts() == {"labeled": 1, "pending": 4}
    assert "a.png was modified" in client.save_graph().json()["detail"]
    assert len(list(read_graphs(output_directory / "graphs.jsonl"))) == 1
    moved_client = start_labeling(labeling_directory=image_directory.rename(tmp_path / "moved"))
    assert moved_client.wait_until_ranked().get_counts() == {"labeled": 1, "pending": 4}


def test_name_lists_apply_to_drafts_and_persist(start_labeling, fake_models):
    client = start_labeling().wait_until_ranked()
    assert client.post_json("names", object_names="worker, hard hat").status_code == 200
    assert client.wait_until_ranked().get_progress()["rankedCount"] == len(WIDTHS)
    fake_models.plain.options = None
    client = start_labeling()
    client.open_image()
    assert list(fake_models.plain.options["object_names"]) == ["worker", "hard hat"]

    client.wait_until_ranked().save_graph()
    fake_models.plain.tasks = ("refer",)
    names = client.client.get("/page/labeling/names").json()
    assert names["lists"] == {"object_names": ["worker", "hard hat"]}
    assert names["usedNames"]["attribute_names"] == ["brown", "tall"]
    client = start_labeling()
    client.open_image(status="pending")
    assert client.image["error"] == "The model made no draft: this model only supports refer"


def test_only_readable_images_inside_the_directory_are_served(
    start_labeling, image_directory, tmp_path, caplog
):
    (outside_path := tmp_path / "images-private/secret.png").parent.mkdir()
    outside_path.write_bytes(encode_image(500))
    (image_directory / "link.png").symlink_to(outside_path)
    (image_directory / "linked").symlink_to(outside_path.parent)
    (image_directory / "damaged.jpg").write_text("not an image")
    (image_directory / "large.png").write_bytes(bytes(20_000))
    non_utf8_name = os.fsdecode(b"caf\xe9.png")
    (image_directory / "c.png").rename(image_directory / non_utf8_name)
    client = start_labeling(max_upload_megabytes=0.01).wait_until_ranked()
    assert "2 images are left out" in caplog.text
    assert client.get_counts() == {"pending": 4, "unreadable": 2}
    assert client.post_json("navigation", key="../images-private/secret.png").status_code == 404

    (image_directory / "a.png").unlink()
    (image_directory / "a.png").symlink_to(outside_path)
    assert client.open_image(order="name") == "a.png"
    assert ("preview" in client.image, "outside" in client.image["error"]) == (False, True)
    assert [client.open_image(order="name") for _ in range(2)] == ["b.png", non_utf8_name]
    assert client.save_graph().status_code == 200
    for expected_error in ("damaged", "--max-upload"):
        client.open_image(order="name", status="unreadable")
        assert expected_error in client.image["error"]


def test_output_directory_is_never_an_input(start_labeling, image_directory, tmp_path):
    client = start_labeling(corrections_directory=image_directory / "labels")
    client.open_image()
    client.save_graph().raise_for_status()
    client = start_labeling(corrections_directory=image_directory / "labels")
    assert client.get_counts() == {"labeled": 1, "pending": 3}
    (tmp_path / "photos").mkdir()
    for settings, expected_message in [
        ({"corrections_directory": None}, "requires --save-to"),
        ({"corrections_directory": image_directory}, "would write into"),
        ({"corrections_directory": tmp_path, "labeling_directory": tmp_path / "photos"}, "write"),
        ({"labeling_directory": tmp_path / "photos"}, "contains no images"),
        ({"labeling_directory": tmp_path / "missing"}, "not a directory"),
    ]:
        with pytest.raises(UsageError, match=expected_message):
            start_labeling(**settings)
