"""Runs each page's Python blocks unmodified, in order and in one namespace.

The quick test substitutes tiny random models for the shipped ones, and the slow test does not.
tests/nn/test_documentation.py runs research.md, whose first block is a module.
"""

import shutil

import av
import pytest
import untrained as tiny
from manual_pages import PAGE_PATHS, ROOT, read_code_blocks
from PIL import Image

from relscene import SceneGraph, write_graphs
from relscene.checkpoints.format import SHIPPED

# Imported before SHIPPED is patched, because they would keep the patched value.
from relscene.inference import text_encoder  # noqa: F401
from relscene.inference.backends import RuntimeOptions, onnx_files  # noqa: F401

EXAMPLE_PAGES = {
    path.name: path
    for path in PAGE_PATHS
    if read_code_blocks(path, "python") and path.name != "research.md"
}
# These export or train a network, which takes several seconds even at tiny size.
SLOW_PAGE_NAMES = {"export.md", "training.md"}
TINY_CONFIGS = {
    "default": tiny.OPEN_VOCABULARY,
    "easg": tiny.two_stage(),
    "rrm": tiny.detector_one_stage(tiny.RRM),
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """The files that the examples read."""
    directory = tmp_path_factory.mktemp("example_inputs")
    shutil.copytree(ROOT / "examples", directory / "examples")
    shutil.copytree(
        ROOT / "examples", directory / "photos", ignore=shutil.ignore_patterns("*.py", "*.md")
    )
    image = Image.open(shutil.copy(ROOT / "examples/basketball.jpg", directory / "photo.jpg"))

    (directory / "my-data").mkdir()
    boxes = [[45, 54, 159, 254], [51, 51, 77, 81]]
    graph = SceneGraph(["player", "ball"], boxes, [[0, 1]], ["throwing"])
    graphs = [graph.replace(image=f"{index}.jpg") for index in range(4)]
    for index, graph in enumerate(graphs):
        image.rotate(index).save(directory / "my-data" / graph.image)
    for name in ("my-data/graphs.jsonl", "truth.jsonl", "new.jsonl", "old.jsonl"):
        write_graphs(directory / name, graphs)

    # The index precedes the frames, so that the file is also readable as a stream.
    with av.open(directory / "clip.mp4", "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("mpeg4", 2, width=image.width, height=image.height)
        for frame in (av.VideoFrame.from_image(image), av.VideoFrame.from_image(image), None):
            container.mux(stream.encode(frame))
    return directory


@pytest.fixture
def working_directory(input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(directory := shutil.copytree(input_directory, tmp_path / "work"))
    return directory


@pytest.fixture(scope="module")
def tiny_weights_directory(tiny_networks, tmp_path_factory):
    """Tiny checkpoints under the shipped names, beside tiny pretrained networks."""
    directory = shutil.copytree(tiny_networks, tmp_path_factory.mktemp("tiny") / "weights")
    tiny.save_external_detector(directory / "facebook/detr-resnet-50")
    shutil.copy(SHIPPED / "default.verifier.json", directory)
    for name, config in TINY_CONFIGS.items():
        tiny.save_checkpoint(directory / f"{name}.safetensors", config)
    return directory


@pytest.fixture
def tiny_models(tiny_weights_directory, monkeypatch):
    """Resolve shipped names to tiny models, on PyTorch because OpenVINO would export them first."""
    monkeypatch.setenv("RELSCENE_PRETRAINED", str(tiny_weights_directory))
    monkeypatch.setattr("relscene.checkpoints.format.SHIPPED", tiny_weights_directory)
    monkeypatch.setattr(
        RuntimeOptions, "__post_init__", lambda self: object.__setattr__(self, "runtime", "torch")
    )


def run_examples(page_name):
    """Execute the page's blocks. An exception fails the test."""
    namespace = {}
    for index, code in enumerate(read_code_blocks(EXAMPLE_PAGES[page_name], "python")):
        exec(compile(code, f"<{page_name}, Python block {index}>", "exec"), namespace)


@pytest.mark.parametrize("page_name", sorted(EXAMPLE_PAGES.keys() - SLOW_PAGE_NAMES))
def test_examples_run_with_tiny_models(page_name, working_directory, tiny_models):
    run_examples(page_name)


@pytest.mark.slow
@pytest.mark.parametrize("page_name", EXAMPLE_PAGES)
def test_examples_run_with_shipped_models(page_name, working_directory):
    run_examples(page_name)
