import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Barrier
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx2
import pytest

from relscene.checkpoints.format import list_shipped_models
from relscene.server import page_routes, request_queue

TOKEN = "a-token-of-twenty-six-bytes"


def test_host_header_must_be_loopback_without_a_token(create_client):
    client = create_client()
    for host in ("localhost:8000", "127.0.0.1:8000", "[::1]:8000", "LOCALHOST"):
        assert client.get("/api/models", headers={"Host": host}).status_code == 200
    for host in ("site.example", "localhost.site.example", "127.0.0.1.site.example", "[", ""):
        for path in ("/", "/api/models"):
            response = client.get(path, headers={"Host": host})
            assert (response.status_code, "loopback name" in response.text) == (403, True)


def test_cross_site_requests_are_rejected(create_client, image, fake_models):
    client = create_client()
    navigation_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    for headers in (
        {"Origin": "https://site.example"},
        {"Origin": "http://localhost:8001"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        navigation_headers,
    ):
        assert client.post("/api/predict", content=image, headers=headers).status_code == 403
        assert client.get("/api/models", headers=headers).status_code == 403
    assert not fake_models.plain.called.is_set()
    response = client.get("/", headers=navigation_headers)
    assert response.status_code == 200
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


def test_every_data_route_requires_the_token(create_client, image, fake_models):
    client = create_client(host="0.0.0.0", token=TOKEN)
    api_paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in api_paths.items() for method in methods]
    routes += [(method, each.path) for each in page_routes.router.routes for method in each.methods]
    invalid_headers = [{}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": b"Bearer \xe9"}]
    for method, path in routes:
        for headers in invalid_headers:
            assert client.request(method, path, headers=headers).status_code == 401, path
    assert not fake_models.plain.called.is_set()
    headers = {"Authorization": f"Bearer {TOKEN}", "Host": "studio.example"}
    assert client.post("/api/predict", content=image, headers=headers).status_code == 200


def test_model_parameter_cannot_be_a_path(create_client, image):
    params = {"model": str(list_shipped_models()["easg"])}
    response = create_client().post("/api/predict", params=params, content=image)
    assert (response.status_code, "use plain, staged" in response.text) == (404, True)


def test_only_search_hits_in_allowed_directories_are_served(create_client, index_path, image):
    client = create_client(index_path=index_path)
    hits = client.get("/api/search?query=person riding horse").json()
    keys = {hit["image"].rpartition("/")[2]: hit["photo"] for hit in hits}
    assert hits[0]["statements"] == ["person.1 riding brown tall horse.1"]
    assert keys["outside.jpg"] is keys["link.jpg"] is None
    assert client.get(f"/api/photos/{keys['inside.jpg']}").content == image
    response = client.get(f"/api/photos/{keys['notes.txt']}")
    assert (response.status_code, "private" in response.text) == (422, False)

    (unindexed_path := index_path.with_name("unindexed.jpg")).write_bytes(image)
    for key in (keys["inside.jpg"][:32] + bytes(unindexed_path).hex(), "inside.jpg", "é"):
        assert client.get(f"/api/photos/{key}").status_code == 404
    (inside_path := index_path.with_name("inside.jpg")).unlink()
    inside_path.symlink_to(index_path.parents[1] / "outside.jpg")
    assert client.get(f"/page/thumbnails/{keys['inside.jpg']}").status_code == 404
    assert client.get("/static/..%2Fapp.py").status_code == 404

    client = create_client(index_path=index_path, image_directories=[index_path.parents[1]])
    assert all(hit["photo"] for hit in client.get("/api/search?query=? riding ?").json())


@pytest.mark.parametrize("path", ["/api/predict", "/page/preview", "/api/corrections"])
def test_oversized_upload_is_rejected_with_or_without_length(create_client, tmp_path, path):
    client = create_client(max_upload_megabytes=0.3, corrections_directory=tmp_path)
    for content in (bytes(2_000_000), iter([bytes(500_000)] * 4)):
        response = client.post(path, content=content)
        assert (response.status_code, "over the limit of" in response.text) == (413, True)


def test_full_queue_rejects_immediately_and_recovers(start_server, fake_models, image):
    fake_models.plain.unblocked.clear()
    url = start_server(queue_capacity=3)
    with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
        with ThreadPoolExecutor(16) as pool:
            futures = [pool.submit(client.post, "/api/predict", content=image) for _ in range(16)]
            responses = (future.result() for future in as_completed(futures))
            # These arrive while the model is blocked, as does the response of the I/O queue.
            rejected = [next(responses) for _ in range(13)]
            preview = client.post("/page/preview", content=image)
            fake_models.plain.unblocked.set()
            assert [response.status_code for response in responses] == [200] * 3
        assert {(each.status_code, each.headers["retry-after"]) for each in rejected} == {
            (429, "1")
        }
        assert preview.json()["width"] == 400
        assert client.post("/api/predict", content=image).status_code == 200


def test_model_requests_run_concurrently(start_server, fake_models, image):
    barrier = Barrier(3, timeout=60)
    fake_models.plain.called = SimpleNamespace(set=barrier.wait)
    client = httpx2.Client(base_url=start_server(), timeout=60, trust_env=False)
    with client, ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(client.post, "/api/predict", content=image) for _ in range(3)]
        assert [future.result().status_code for future in futures] == [200] * 3


def test_stalled_upload_releases_its_slot(start_server, image, monkeypatch):
    url = start_server(queue_capacity=1)
    with monkeypatch.context() as patch:
        patch.setattr(request_queue, "UPLOAD_TIMEOUT_SECONDS", 0.05)
        with socket.create_connection(("127.0.0.1", urlsplit(url).port), 60) as connection:
            connection.sendall(
                b"POST /api/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n1"
            )
            assert connection.recv(12) == b"HTTP/1.1 408"
    assert httpx2.post(f"{url}/api/predict", content=image, trust_env=False).status_code == 200
