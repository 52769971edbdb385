"""The CUDA backend: on a simulated device, and on a GPU if there is one."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from untrained import OPEN_VOCABULARY, save_checkpoint, two_stage

from relscene.checkpoints.format import read_checkpoint
from relscene.inference.backends import RuntimeOptions, cuda, cuda_graphs
from relscene.inference.backends.cuda_transfer import download_tensors, upload_stacked
from relscene.inference.label_space import build_text_embeddings
from relscene.inference.preprocessing import resize_image
from relscene.inference.session import InferenceSession
from relscene.models.box_ops import compute_nms_mask
from relscene.models.capture_mode import use_capture_mode
from relscene.structures.predictions import InputObjects, TextEmbeddings

VARIABLE_VIEW = OPEN_VOCABULARY | {"flip": True, "detr_pixel_count": 64 * 64}
IMAGE_SIZES = [(64, 48), (40, 80), (64, 48), (90, 30), (64, 48)]
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


class HostReadGuard(TorchFunctionMode):
    """Rejects the host reads that bypass the dispatcher on a CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "numpy", "cpu"), function
        return function(*args, **kwargs or {})


class SynchronizationGuard(TorchDispatchMode):
    """Rejects operators that upload a constant, or whose value or shape the host must wait for."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if operator is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        else:
            assert not tags & set(operator.tags), operator
            assert operator.overloadpacket.__name__ not in ("lift_fresh", "nms"), operator
        return operator(*args, **kwargs or {})


class SimulatedDevice:
    """A ``CudaDevice`` on the CPU that counts its calls. A replay overwrites earlier outputs."""

    use_stream, has_capture_failed = nullcontext, False

    def __init__(self, device=None):
        self.counts, self.last_outputs = Counter(), {}

    def allocate_pinned(self, byte_count):
        return torch.empty(byte_count, dtype=torch.uint8)

    def upload_buffer(self, buffer):
        self.counts["uploads"] += 1
        return buffer.clone()

    def download_buffer(self, buffer):
        self.counts["downloads"] += 1
        return buffer.numpy()

    def capture_graph(self, function):
        self.counts["captures"] += 1

        def replay_graph():
            for tensor in self.last_outputs.values():
                tensor.fill_(-1)
            with use_capture_mode():
                self.last_outputs = {name: x.clone() for name, x in function().items()}
            return self.last_outputs

        return replay_graph


@pytest.fixture(scope="module")
def checkpoints(tiny_networks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cuda")
    configs = {"variable-view": VARIABLE_VIEW, "two-stage": two_stage()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELSCENE_PRETRAINED", str(tiny_networks))
        yield {
            name: read_checkpoint(save_checkpoint(directory / f"{name}.safetensors", config))
            for name, config in configs.items()
        }


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "BATCH_SIZES", (1, 4))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "cpu":
        monkeypatch.setattr(cuda, "CudaDevice", SimulatedDevice)
    return request.param


def create_sessions(checkpoint, device, precision="fp32"):
    """Return a session on the CUDA backend, and an eager one with the same weights."""
    options = RuntimeOptions(device, "torch", precision)
    session, eager_session = (InferenceSession(checkpoint, options) for _ in range(2))
    session.backend = cuda.CudaBackend(device, precision, None)
    session.load_graph("sgdet")
    return session, eager_session


def create_images(checkpoint, sizes):
    generator, backbones = np.random.default_rng(0), checkpoint.metadata.backbones.values()
    images = [Image.fromarray(generator.integers(0, 256, (4, 4, 3), np.uint8)) for _ in sizes]
    return [
        tuple(resize_image(image.resize(size), backbone.view) for backbone in backbones)
        for image, size in zip(images, sizes, strict=True)
    ]


def assert_same_predictions(actual, expected):
    assert len(expected.pair_indices) > 1
    # Pairs with nearly equal scores may come in either order.
    actual_rows, expected_rows = (np.lexsort(x.pair_indices.T) for x in (actual, expected))
    for name, value in expected._asdict().items():
        actual_value = getattr(actual, name)
        if name.startswith(("pair", "predicate", "triplet", "relation")):
            actual_value, value = actual_value[actual_rows], value[expected_rows]
        if value is not None:
            np.testing.assert_allclose(actual_value, value, atol=2e-4, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("name", ["variable-view", "two-stage"])
def test_padded_batches_equal_eager_single_images(checkpoints, device, name):
    checkpoint = checkpoints[name]
    session, eager_session = create_sessions(checkpoint, device)
    images, text = create_images(checkpoint, IMAGE_SIZES), build_text_embeddings(checkpoint, 0.5)
    expected = [eager_session.detect([views], text)[0]["final"] for views in images]
    with ThreadPoolExecutor(2) as executor:
        spans = slice(0, 5), slice(1, 3)
        batches = executor.map(lambda span: session.detect(images[span], text), spans)
    for span, batch in zip(spans, batches, strict=True):
        for stages, predictions in zip(batch, expected[span], strict=True):
            assert_same_predictions(stages["final"], predictions)
    assert session.detect([], text) == []
    assert ("CUDA graphs" in str(session.backend)) == (name == "variable-view")


def test_name_tables_and_supplied_objects_equal_eager(checkpoints, device, monkeypatch):
    checkpoint = checkpoints["variable-view"]
    sessions = create_sessions(checkpoint, device)
    images, text = create_images(checkpoint, IMAGE_SIZES[:1]), build_text_embeddings(checkpoint, 0)
    monkeypatch.setattr(cuda, "_HEAD_CACHE_SIZE", 1)
    monkeypatch.setattr(cuda, "_MAX_CAPTURED_TABLE_BYTES", sum(table.nbytes for table in text))
    same_shapes = build_text_embeddings(checkpoint, 2)
    smaller = text._replace(attributes=text.attributes[:0])
    oversized = text._replace(attributes=np.tile(text.attributes, (2, 1)))
    for tables in (text, same_shapes, smaller, oversized):
        assert_same_predictions(*(x.detect(images, tables)[0]["final"] for x in sessions))
    boxes = np.float32([[0.1, 0.1, 0.5, 0.9], [0.3, 0.5, 1, 1]])
    objects = InputObjects(boxes, np.ones(2, np.float32), np.array([[0, 1], [1, 0]]))
    assert_same_predictions(
        *(x.predict_objects(images[0], text, objects, 2, with_embeddings=True) for x in sessions)
    )


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_later_batches_make_one_upload_one_download_and_no_capture(checkpoints, device):
    checkpoint = checkpoints["variable-view"]
    backend = (session := create_sessions(checkpoint, device)[0]).backend
    images = create_images(checkpoint, IMAGE_SIZES)
    text = TextEmbeddings(*map(np.copy, build_text_embeddings(checkpoint, 0)))
    session.detect(images[:1], text)
    # The captured functions keep their own reference to the method.
    backend._run_eager = lambda *_: pytest.fail("a graph ran eagerly")
    for batch in (images[:3], images[3:4]):
        backend._cuda.counts.clear()
        session.detect(batch, text)
        assert backend._cuda.counts == {"uploads": 1, "downloads": 1}
    assert len(backend._tables) == len(text)
    del text
    assert not backend._tables


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_captured_functions_do_not_synchronize(checkpoints, device, monkeypatch):
    checkpoint, capture_graph = checkpoints["variable-view"], SimulatedDevice.capture_graph

    def capture_guarded(self, function):
        function()
        with HostReadGuard(), SynchronizationGuard():
            function()
        return capture_graph(self, function)

    monkeypatch.setattr(SimulatedDevice, "capture_graph", capture_guarded)
    monkeypatch.setattr(cuda_graphs, "BATCH_SIZES", (2,))
    monkeypatch.setattr(cuda, "_list_view_shapes", lambda view: [resize_image(image, view).shape])
    image = Image.new("RGB", IMAGE_SIZES[0])
    session = create_sessions(checkpoint, device, "bf16")[0]
    session.detect(create_images(checkpoint, [image.size]), build_text_embeddings(checkpoint, 0))
    assert session.backend._cuda.counts["captures"] == 4
    assert str(session.backend) == "PyTorch, cpu, bf16, CUDA graphs"


def test_transfers_preserve_dtypes_and_shapes(device):
    arrays = {"bytes": np.uint8([1, 2, 3]), "indices": np.int64([[4, 5], [6, 7]]).T}
    arrays |= {"empty": np.zeros((2, 0), np.float32), "mask": np.array([True, False])}
    cuda_device = cuda.CudaDevice(torch.device(device))
    tensors = upload_stacked(cuda_device, {name: [x, x] for name, x in arrays.items()})
    tensors["strided"] = tensors["indices"][:1, 0, 0]
    actual = download_tensors(cuda_device, tensors)
    assert actual.pop("strided").tolist() == [4]
    for name, array in arrays.items():
        np.testing.assert_array_equal(actual[name], np.stack([array, array]), strict=True)


def test_failed_capture_falls_back_to_eager_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    torch.cuda.stream = nullcontext
    cuda_device, graph = cuda.CudaDevice(torch.device("cuda")), torch.cuda.CUDAGraph()
    function = Mock(side_effect=["warm-up", "captured", "warm-up", RuntimeError("not permitted")])
    assert cuda_device.capture_graph(function)() == "captured"
    assert [cuda_device.capture_graph(function) for _ in range(2)] == [function] * 2
    assert (graph.replay.call_count, graph.capture_end.call_count) == (1, 2)
    assert caplog.text.count("running eagerly: not permitted") == 1


def test_captured_nms_equals_greedy_nms():
    generator = torch.Generator().manual_seed(0)
    corners = 0.5 * torch.rand(20, 140, 2, generator=generator)
    boxes = torch.cat([corners, corners + 0.3], dim=-1)
    labels = torch.randint(2, (20, 140), generator=generator)
    is_valid = torch.rand(20, 140, generator=generator) > 0.2
    expected = compute_nms_mask(boxes, labels, is_valid, 0.5)
    with use_capture_mode():
        assert torch.equal(compute_nms_mask(boxes, labels, is_valid, 0.5), expected)
    assert 0 < expected.sum() < is_valid.sum()
