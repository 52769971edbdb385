import gc
import os
import subprocess
from pathlib import Path

import pytest
import skimage.data
from filelock import FileLock
from hypothesis import settings

import relscene
from relscene.cli import main

IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IS_XDIST_WORKER:  # PyTorch's idle threads spin, and would slow the other processes
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if hasattr(os, "sched_setaffinity"):  # so do OpenVINO's, whose count follows the affinity
        cores = sorted(os.sched_getaffinity(0))
        worker_index = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[worker_index % 2 :: 2] or cores)

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Exempt the imported libraries from garbage collection, which otherwise rescans them."""
    gc.freeze()


@pytest.fixture(scope="session")
def data():
    """Public data sets, kept beside the checkout. Tests that need them skip without them."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return directory


@pytest.fixture
def cli(capsys):
    """Run the command line in this process; return its returncode, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return subprocess.CompletedProcess(arguments, stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Exports and features go to a directory of this run, unless RELSCENE_CACHE names one."""
    base = tmp_path_factory.getbasetemp()
    directory = (
        os.environ.get("RELSCENE_CACHE") or (base.parent if IS_XDIST_WORKER else base) / "cache"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELSCENE_CACHE", str(directory))
        yield Path(directory)


@pytest.fixture(scope="session")
def model(cache_directory):
    """The shipped two-stage model on the default runtime."""
    cache_directory.mkdir(exist_ok=True)
    with FileLock(cache_directory / "easg.lock"):  # one process exports it, and the others wait
        return relscene.load("easg-dense")


@pytest.fixture(scope="session")
def samples():
    """The directory of images that scikit-image ships."""
    return Path(skimage.data.data_dir)


@pytest.fixture(scope="session")
def tiny_networks(tmp_path_factory):
    from untrained import save_pretrained

    save_pretrained(directory := tmp_path_factory.mktemp("pretrained"))
    return directory


@pytest.fixture
def untrained(tiny_networks, tmp_path, monkeypatch):
    """Return a function that saves a checkpoint of a small model with this config."""
    from untrained import save_checkpoint

    monkeypatch.setenv("RELSCENE_PRETRAINED", str(tiny_networks))
    return lambda config: save_checkpoint(tmp_path / "model.safetensors", config)
