"""``relscene predict --ray`` with a fake model, on one cluster that listens only on loopback."""

import ipaddress
import os
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from fake_model import FakeModel, FakeModelSpec, install_model
from PIL import Image

from relscene import SceneGraph, write_graphs
from relscene.bulk.cluster import Shard, allocate_workers
from relscene.bulk.job import PredictionJob
from relscene.bulk.object_file import ObjectFile
from relscene.bulk.resumable_output import ResumableOutput
from relscene.errors import UsageError
from relscene.inference.backends import RuntimeOptions
from relscene.inference.postprocessing import PostProcessConfig

HEAD_SCRIPT = """
import sys
from relscene.bulk.ray_session import open_ray_session
with open_ray_session("local", num_cpus=2, num_gpus=0, object_store_memory=200 << 20):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def fake_model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("relscene.cli.predict.ModelSpec", FakeModelSpec)
    return install_model(monkeypatch, FakeModel())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        directory = tmp_path_factory.mktemp("node")
        with subprocess.Popen([sys.executable, "-c", HEAD_SCRIPT], cwd=directory, **pipes) as head:
            address = head.stdout.readline().strip()
            yield SimpleNamespace(address=address, head=psutil.Process(head.pid))


def find_processes(cluster, title):
    processes = []
    for process in cluster.head.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if title in " ".join(process.cmdline()):
                processes.append(process)
    return processes


def test_local_cluster_uses_only_loopback(cluster):
    processes = [cluster.head, *find_processes(cluster, "gcs"), *find_processes(cluster, "raylet")]
    endpoints = [e for p in processes for c in p.net_connections() for e in (c.laddr, c.raddr)]
    hosts = {endpoint.ip.removeprefix("::ffff:") for endpoint in endpoints if endpoint}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)
    [dashboard] = find_processes(cluster, "dashboard.py")
    assert "--disable-frontend" in dashboard.cmdline()
    assert dashboard.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    home = Path(dashboard.environ()["HOME"])
    assert home != Path.home() and (home / "ray_bootstrap_config.yaml").is_file()


def test_cluster_resumes_local_run_and_survives_killed_worker(cli, cluster, monkeypatch):
    Path("images").mkdir()
    for index in range(6):
        Image.new("RGB", (8 + index, 6)).save(f"images/{index}.jpg")
    Path("images/2-truncated.jpg").write_bytes(Path("images/2.jpg").read_bytes()[:300])
    local_result = cli("predict", "images", "--out", "local.jsonl")
    lines = Path("local.jsonl").read_text().splitlines(keepends=True)
    assert len(lines) == 6 and '"attributes":["red"]' in lines[-1]
    Path("ray.jsonl").write_text(lines[0] + lines[1][:40])
    append_result, killed = ResumableOutput.append_result, []

    def kill_worker_and_append(*arguments):
        if not killed:
            workers = find_processes(cluster, ".submit") or find_processes(cluster, "MapWorker")
            killed.append(workers[0])
            killed[0].kill()
        append_result(*arguments)

    monkeypatch.setattr(ResumableOutput, "append_result", kill_worker_and_append)
    result = cli(
        "predict", "images", "--out", "ray.jsonl", "--ray", cluster.address, "--workers", 2
    )
    assert killed and Path("ray.jsonl").read_text() == "".join(lines)
    assert result.returncode == local_result.returncode == 1 and not result.stdout
    assert "1 of 7 images are done" in result.stderr and "Ray workers: 2" in result.stderr
    error = local_result.stderr.splitlines()[-1]
    assert "images/2-truncated.jpg" in error and error in result.stderr


def test_shard_carries_its_objects_and_rejects_files_that_differ(fake_model, tmp_path, monkeypatch):
    paths = [Path(f"{name}.png") for name in ("changed", "missing", "valid", "other", "unlisted")]
    for path in paths:
        Image.new("RGB", (8, 6)).save(path)
    graphs = [SceneGraph([path.stem], [[0, 0, 4, 4]], image=path.name) for path in paths[:4]]
    write_graphs("objects.jsonl", graphs)
    job = PredictionJob(
        paths, PostProcessConfig(), 1, ObjectFile.read(Path("objects.jsonl"), paths)
    )
    shard = Shard.from_job(job, [*paths[:3], paths[4]])
    assert len(shard.job.object_file.entries) == 3
    Image.new("RGB", (80, 60)).save(paths[0])
    paths[1].unlink()
    monkeypatch.chdir(tmp_path.parent)
    changed, missing, valid, unlisted = shard.run(fake_model)
    assert changed.reason.startswith("the worker") and missing.reason.startswith("the worker")
    assert (valid.path, valid.graph.labels) == (tmp_path / "valid.png", ("valid",))
    assert unlisted == (tmp_path / "unlisted.png", "objects.jsonl has no graph for it")


@pytest.mark.parametrize(
    ("nodes", "worker_count", "options", "expected"),
    [
        ([{"CPU": 2}], None, {}, (1, 2, 0)),
        ([{"CPU": 2}], 2, {}, (2, 1, 0)),
        ([{}, {"CPU": 16}, {"CPU": 6}], None, {}, (5, 4, 0)),
        ([{"CPU": 16}], None, {"threads": 8}, (2, 8, 0)),
        ([{"CPU": 8, "GPU": 4}, {"CPU": 8}], None, {}, (4, 2, 1)),
        ([{"CPU": 8, "GPU": 4}], None, {"device": "cpu"}, (2, 4, 0)),
        ([{"CPU": 2}], 3, {}, "for 2 workers with 1 CPU each, not for 3"),
        ([{"CPU": 3}, {"CPU": 3}], None, {"threads": 4}, "for 0 workers with 4 CPUs"),
        ([{"CPU": 8}], None, {"device": "cuda"}, "and a GPU"),
    ],
)
def test_allocation_fits_cluster_resources(nodes, worker_count, options, expected):
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            allocate_workers(nodes, worker_count, RuntimeOptions(**options))
    else:
        assert allocate_workers(nodes, worker_count, RuntimeOptions(**options)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ray", "127.0.0.1:{port}"], "no Ray cluster answers"),
        (["--ray", "ray://127.0.0.1:{port}"], "Ray Client"),
        (["--ray", "127.0.0.1"], "must be HOST:PORT"),
        (["--ray", "127.0.0.1:port"], "must be HOST:PORT"),
        (["--ray", "local", "--device", "cuda:1"], "its own GPU"),
        (["--workers", "2"], "needs --ray"),
    ],
)
def test_invalid_arguments_are_reported(cli, arguments, message):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        port = bound_socket.getsockname()[1]
        result = cli("predict", "a.png", *(argument.format(port=port) for argument in arguments))
    assert result.returncode == 2 and message in result.stderr


def test_missing_extra_is_reported(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli("predict", "a.png", "--ray", "local")
    assert result.returncode == 2 and ".[ray]" in result.stderr
