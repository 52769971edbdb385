import base64
import io
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from relscene import read_graphs
from relscene.errors import UsageError
from relscene.formats.graph_file import to_record
from relscene.server.corrections import compute_image_id


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "corrected"


@pytest.fixture
def client(create_client, directory):
    return create_client(corrections_directory=directory)


@pytest.fixture
def save_graph(client, image):
    def post_correction(graph, image=image, client=client, **fields):
        record = graph if isinstance(graph, dict) else to_record(graph)
        body = {"name": "a.jpg", "photo": base64.b64encode(image).decode(), "graph": record}
        return client.post("/api/corrections", json=body | fields)

    return post_correction


@pytest.fixture
def rotated_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (300, 400)).save(buffer := io.BytesIO(), "JPEG", exif=exif)
    return buffer.getvalue()


@pytest.fixture
def create_graph(rider_graph):
    return lambda label: rider_graph.replace(labels=["person", label, "hat"])


def read_labels(path):
    return [graph.labels[1] for graph in read_graphs(path)]


def test_save_without_revision_archives_the_previous_graph(
    save_graph, create_graph, directory, image, rotated_image
):
    assert save_graph(create_graph("horse")).json()["graphs"] == 1
    assert save_graph(create_graph("mule"), rotated_image).json()["graphs"] == 2
    result = save_graph(create_graph("pony"), name="renamed.png").json()
    assert (result["replaced"], result["graphs"]) == (True, 2)
    assert (directory / result["image"]).read_bytes() == image

    _, graph = read_graphs(directory / "graphs.jsonl")
    assert graph.object_scores is graph.relation_scores is None
    assert graph.attributes == ((), ("brown", "tall"), ())
    assert read_labels(directory / "graphs.jsonl") == ["mule", "pony"]
    assert read_labels(directory / ".replaced.jsonl") == ["horse"]


def test_stale_revision_is_a_conflict(save_graph, create_graph, directory):
    first = save_graph(create_graph("horse"), expected_revision="").json()["revision"]
    second = save_graph(create_graph("pony"), expected_revision=first).json()["revision"]
    for revision in ("", first):
        assert save_graph(create_graph("mule"), expected_revision=revision).status_code == 409
    # A retry after a lost response replaces nothing, so it succeeds.
    assert save_graph(create_graph("pony"), expected_revision=first).json()["revision"] == second
    assert read_labels(directory / ".replaced.jsonl") == ["horse"]

    path = directory / "graphs.jsonl"
    path.write_text(path.read_text().replace("pony", "zebra"))
    assert save_graph(create_graph("mule"), expected_revision=second).status_code == 409
    assert read_labels(path) == ["zebra"]


def test_one_of_several_concurrent_servers_wins(save_graph, create_graph, create_client, directory):
    clients = {name: create_client(corrections_directory=directory) for name in "abcd"}

    def save_with_client(name):
        return save_graph(
            create_graph(name), client=clients[name], expected_revision=""
        ).status_code

    with ThreadPoolExecutor(len(clients)) as executor:
        status_codes = dict(zip(clients, executor.map(save_with_client, clients), strict=True))
    assert sorted(status_codes.values()) == [200, 409, 409, 409]
    assert read_labels(directory / "graphs.jsonl") == [min(status_codes, key=status_codes.get)]


def test_removal_checks_the_revision_and_keeps_the_history(
    save_graph, create_graph, client, directory, image
):
    first, second = (save_graph(create_graph(name)).json()["revision"] for name in ("ox", "yak"))
    url = f"/page/corrections/{compute_image_id(image)}"
    assert client.delete(url, params={"expected_revision": first}).status_code == 409
    assert client.delete(url, params={"expected_revision": second}).status_code == 204
    history = client.get(url).json()
    assert (history["revision"], read_labels(directory / "graphs.jsonl")) == ("", [])
    assert [each["graph"]["objects"][1]["label"] for each in history["versions"]] == ["yak", "ox"]


def test_save_preserves_malformed_lines(save_graph, create_graph, directory):
    save_graph(create_graph("horse"))
    path = directory / "graphs.jsonl"
    path.write_text(path.read_text() + '{"image": "b.jpg", "obj')
    (directory / ".replaced.jsonl").write_text('{"truncated')
    assert save_graph(create_graph("pony")).status_code == 200
    assert path.read_text().splitlines()[0] == '{"image": "b.jpg", "obj'
    truncated, archived = (directory / ".replaced.jsonl").read_text().splitlines()
    assert (truncated, json.loads(archived)["objects"][1]["label"]) == ('{"truncated', "horse")


def test_private_graph_file_stays_private(save_graph, create_graph, directory, rotated_image):
    save_graph(create_graph("horse"))
    (directory / "graphs.jsonl").chmod(0o600)
    save_graph(create_graph("pony"))
    image_name = save_graph(create_graph("mule"), rotated_image).json()["image"]
    for name in ("graphs.jsonl", ".replaced.jsonl", image_name):
        assert stat.S_IMODE((directory / name).stat().st_mode) == 0o600


def test_names_take_the_spelling_of_the_data_set(
    save_graph, rider_graph, directory, rotated_image, cli
):
    save_graph(rider_graph)
    variant = rider_graph.replace(
        labels=["Person", "kite", "KITE"],
        predicates=["Ride", "wear"],
        attributes=[[], ["Brown"], []],
    )
    respelled = save_graph(variant, rotated_image).json()["respelled"]
    assert respelled == {"Person": "person", "KITE": "kite", "Ride": "ride", "Brown": "brown"}
    assert list(read_graphs(directory / "graphs.jsonl"))[1].labels == ("person", "kite", "kite")
    assert cli("check", directory, "--no-analysis").returncode == 0


def test_file_name_is_never_used_as_a_path(save_graph, directory, rider_graph, tmp_path):
    name = "../../escaped.jpg/../x.py"
    image_name = save_graph(rider_graph, name=name).json()["image"]
    paths = {path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"}
    assert paths == {directory / "graphs.jsonl", directory / image_name}
    assert image_name.endswith(".jpg")
    assert json.loads((directory / "graphs.jsonl").read_text())["original_name"] == name


def test_graphs_unusable_for_training_are_rejected(save_graph, directory, rider_graph, image):
    dangling_relation = {"subject": 0, "predicate": "on", "object": 7}
    for graph, expected_detail in [
        (rider_graph.replace(width=800), "400 x 300, not 800 x 300"),
        (rider_graph.keep_objects([]), "no objects"),
        (rider_graph.replace(boxes=rider_graph.boxes / 400), "0..1"),
        (rider_graph.replace(boxes=rider_graph.boxes + 255), "person.1 has no area"),
        (rider_graph.replace(pairs=[[0, 1], [2, 2]]), "hat.1 to itself"),
        (to_record(rider_graph) | {"relations": [dangling_relation]}, "3 objects"),
        (rider_graph.replace(labels=["x" * 201] * 3), "200 characters"),
        (rider_graph.replace(attributes=[["x" * 201]] * 3), "200 characters"),
    ]:
        response = save_graph(graph)
        assert response.status_code == 422
        assert expected_detail in response.json()["detail"]
    assert save_graph(rider_graph, image[:-900]).status_code == 422
    assert not list(directory.iterdir())
    assert save_graph(rider_graph.keep_objects([]), allow_empty=True).json()["graphs"] == 1


def test_directory_with_another_data_set_is_rejected(create_client, tmp_path):
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(UsageError, match=r"contains train\.jsonl"):
        create_client(corrections_directory=tmp_path)
