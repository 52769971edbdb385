import base64
import json
import re
import weakref

import pytest

import relscene
from relscene.formats.graph_file import from_record, to_record
from relscene.server.downloads import DOWNLOAD_FORMATS
from relscene.server.model_registry import MAX_LOADED_MODELS, ModelRegistry
from relscene.server.schemas import Hit, Match, ReportedResults


def test_real_model_responses_equal_the_python_results(create_client, samples):
    model, image = relscene.load("easg-dense"), (samples / "astronaut.png").read_bytes()
    client = create_client(ModelRegistry({"easg-dense": lambda: model}))
    graph = model.predict(image, top=5, threshold=0)
    response = client.post("/api/predict?top=5&threshold=0", content=image)
    assert from_record(response.json()) == graph
    assert len(graph.predicates) == 5

    objects = {"boxes": graph.boxes[:2].tolist(), "labels": graph.labels[:2]}
    params = {name: json.dumps(value) for name, value in objects.items()}
    response = client.post("/api/predict", params=params, content=image)
    assert from_record(response.json()) == model.predict(image, **objects)

    subject, predicate, *_ = graph.relations[0]
    params = {"query": f"{graph.labels[subject]} {predicate} ?", "threshold": 0}
    matches = client.post("/api/refer", params=params, content=image).json()
    assert matches[0]["subject"] == graph.labels[subject]
    assert "500" in client.post("/api/refer?query=" + "a " * 300, content=image).json()["detail"]
    assert client.get("/api/models/easg-dense").json()["objects"] == list(model.vocabulary.objects)


def test_models_are_selected_by_name(create_client, image):
    client = create_client()
    assert client.get("/api/models").json()[:2] == ["plain", "staged"]
    assert client.get("/api/models/plain").json()["predicates"]["ride"] == "riding"
    stages = client.post("/api/stages?model=staged&top=1", content=image).json()
    predicates = {name: from_record(graph).predicates for name, graph in stages.items()}
    assert predicates == {"rough": ("on",), "refined": ("ride",)}


def test_predictions_contain_attributes(create_client, image):
    objects = create_client().post("/api/predict", content=image).json()["objects"]
    assert [each.get("attributes") for each in objects] == [None, ["brown", "tall"], None]


def test_refer_reports_the_query_and_the_cause_of_an_empty_list(create_client, image):
    client = create_client()
    for query, expected_status, expected_count in [
        ("blorp", "cannot_judge", 0),
        ("dog", "not_found", 0),
        ("two brown ponies riding today", "found", 2),
    ]:
        response = client.post(f"/api/refer?query={query}", content=image)
        body = client.post(f"/api/refer?query={query}&report=true", content=image).json()
        assert response.headers["Query-Status"] == body["status"] == expected_status
        assert (response.json(), len(body["results"])) == (body["results"], expected_count)
        assert ReportedResults[Match].model_validate(body).status == expected_status
    assert body["report"]["substitutions"]["pony"][0] == "horse"
    assert body["report"]["ignored_words"] == ["today"]


def test_search_reports_the_query_and_the_matched_objects(create_client, index_path):
    client = create_client(index_path=index_path)
    body = client.get("/api/search?query=person riding horse&report=true").json()
    response = ReportedResults[Hit].model_validate(body)
    hit = response.results[0]
    assert (response.status, "horse" in response.report.interpretation) == ("found", True)
    assert [hit.objects[index].label for index in hit.object_indices] == ["person", "horse"]
    assert client.get("/api/search?query=person riding horse").json() == body["results"]


def test_unserved_images_are_reported_at_startup(create_client, index_path, tmp_path, caplog):
    create_client(index_path=index_path, image_directories=[tmp_path])
    assert not caplog.text
    create_client(index_path=index_path)
    assert re.search(r"2 of 4 checked photos .* --photos.*outside\.jpg", caplog.text)


def test_invalid_requests_return_the_cause(create_client, image):
    client = create_client()
    for path, content, status_code, expected_detail in [
        ("predict", b"", 422, "empty"),
        ("predict", b"plain text", 422, "damaged"),
        ("predict", b"P5 20000 20000 255 ", 422, "300 megapixels"),
        ("predict?threshold=nan", image, 422, "threshold"),
        ("predict?top=100000", image, 422, "top"),
        ("predict?treshold=0", image, 422, "treshold: unknown"),
        ("predict?boxes=[[1,2]]", image, 422, "boxes.0: List should have at least 4"),
        ("predict?model=refer_only", image, 422, "only supports refer"),
        ("predict?model=corrupt", image, 503, "weights are corrupt"),
        ("refer", image, 422, "query"),
        ("refer?query=dog&object_names=a,A", image, 422, "object_names: name 2"),
        ("corrections", b"{}", 404, "--save-to"),
    ]:
        response = client.post(f"/api/{path}", content=content)
        assert response.status_code == status_code, path
        assert expected_detail in response.json()["detail"]
    assert client.post("/api/predict", content=image[: len(image) // 2]).status_code == 422
    response = client.post("/api/predict", files={"photo": image})
    assert (response.status_code, "--data-binary" in response.text) == (415, True)
    assert "--index" in client.get("/api/search?query=person on horse").json()["detail"]
    assert client.post("/api/predict", content=image).status_code == 200


def test_evicted_models_are_garbage_collected():
    class CyclicModel:
        def __init__(self):
            self.self_reference = self

    registry = ModelRegistry(dict.fromkeys("abcde", CyclicModel))
    references = [weakref.ref(registry.get_model(name)) for name in registry.names]
    assert registry.get_model("e") is references[-1]()
    assert sum(reference() is not None for reference in references) <= MAX_LOADED_MODELS + 1


def test_openapi_document_defines_every_referenced_schema(create_client):
    response = create_client().get("/openapi.json")
    paths, schemas = response.json()["paths"], response.json()["components"]["schemas"]
    assert {"/api/predict", "/api/refer", "/api/search"} <= paths.keys()
    assert "requestBody" in paths["/api/predict"]["post"]
    references = set(re.findall(r'"\$ref":"#/components/schemas/([^"]+)"', response.text))
    assert "Graph" in references <= schemas.keys()
    assert "attributes" in schemas["SceneObject"]["properties"]


@pytest.fixture
def download_graph(create_client, image):
    client = create_client()

    def post_download(format_name, graph, name):
        body = {"name": name, "photo": base64.b64encode(image).decode(), "graph": to_record(graph)}
        response = client.post(f"/page/downloads/{format_name}", json=body)
        assert response.headers["content-type"] == "application/octet-stream"
        return response.content

    return post_download


@pytest.mark.parametrize("format_name", DOWNLOAD_FORMATS)
def test_downloads_escape_markup(download_graph, fake_models, markup_name, format_name):
    content = download_graph(format_name, fake_models.markup.graph, f"{markup_name}.jpg")
    assert (b"PNG" if format_name == "png" else b"horse") in content
    assert format_name not in ("html", "svg", "graphml") or b"<img src=x" not in content


@pytest.mark.parametrize("format_name", sorted(DOWNLOAD_FORMATS.keys() - {"png"}))
def test_downloads_keep_attributes_and_unicode_spaces(download_graph, rider_graph, format_name):
    graph = rider_graph.replace(labels=["person", "polo\u00a0pony", "hat"])
    text = download_graph(format_name, graph, "10.15\u202fAM.jpg").decode()
    assert "brown" in text
    assert "\\xa0" not in text
    if format_name in ("jsonl", "html", "coco"):  # JSON may escape them, but only once
        assert "\\\\u" not in text
    else:
        assert "u202f" not in text


def test_downloads_contain_no_formulas_or_server_paths(download_graph, rider_graph):
    graph = rider_graph.replace(labels=[" =1+1", "a;=1+1;b", "hat"])
    assert not re.search(r'[,;]"? *=1', download_graph("csv", graph, "a.jpg").decode())
    for format_name in ("graphml", "html", "coco", "csv"):
        content = download_graph(format_name, rider_graph, "a.jpg")
        assert (b"a.jpg" in content, b"/a.jpg" in content) == (True, False)


def test_routes_take_name_lists_and_read_no_file(create_client, fake_models, image, tmp_path):
    (path := tmp_path / "names.txt").write_text("private")
    client = create_client()
    params = {"object_names": "Dog, hard hat", "predicate_names": '["on, or in"]'}
    params["attribute_names"] = str(path)
    for route, query in [("predict", {}), ("stages", {}), ("refer", {"query": "dog"})]:
        client.post(f"/api/{route}", params=params | query, content=image).raise_for_status()
        names = [fake_models.plain.options.pop(key) for key in params]
        assert names == [("Dog", "hard hat"), ("on, or in",), (str(path),)]
    response = client.post("/api/predict", params={"object_names": "a,A"}, content=image)
    assert response.is_client_error and "object_names: name 2" in response.json()["detail"]
