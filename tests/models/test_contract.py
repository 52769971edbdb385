"""The behavior that every architecture must have, at tiny size."""

import logging

import numpy as np
import onnxruntime
import pytest
import torch
import untrained
from torch.utils._pytree import tree_map
from training.conftest import blocks  # noqa: F401
from untrained import DENSE, EASG, FREQ, MOTIFS, OPEN_VOCABULARY, RCNN, RRM, SGTR, SSAS

import relscene
from relscene.checkpoints.format import read_checkpoint
from relscene.inference.backends import RuntimeOptions
from relscene.inference.backends.onnx_export import write_standalone_graph
from relscene.inference.graphs import flatten_fields
from relscene.inference.label_space import build_text_embeddings
from relscene.inference.session import InferenceSession
from relscene.models.open_vocabulary.model import OpenVocabularyModel
from relscene.models.registry import ARCHITECTURES, load_model
from relscene.structures.predictions import ImageBatch, InputObjects

CONFIGS = {
    "dense-freq": untrained.two_stage(DENSE | {"mirror": True}, FREQ | {"overlap": True}),
    "ensemble-easg": untrained.two_stage(untrained.ENSEMBLE, EASG),
    "rcnn-motifs": untrained.two_stage(RCNN, MOTIFS),
    "rrm": untrained.one_stage(RRM),
    "sgtr": untrained.one_stage(SGTR),
    "detector-rrm": untrained.detector_one_stage(RRM),
    "proposal-rrm": untrained.proposal_one_stage(RRM, EASG),
    "open-vocabulary": OPEN_VOCABULARY,
    "open-vocabulary-flip": OPEN_VOCABULARY | {"flip": True, "detr_pixel_count": 64 * 96},
    "open-vocabulary-heatmap": untrained.SINGLE_BACKBONE,
    "ssas": SSAS,
}
GRAPH_MODELS = [name for name in CONFIGS if name != "ssas"]
SUPPLIED_BOX_MODELS = [
    name for name in CONFIGS if name.startswith(("dense", "ensemble", "rcnn", "open"))
]
BOXES = torch.tensor([[0.1, 0.1, 0.5, 0.9], [0.2, 0, 0.4, 0.3], [0.3, 0.5, 1, 1], [0, 0, 0.9, 0.6]])


@pytest.fixture(scope="module", autouse=True)
def pretrained_directory(tiny_networks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELSCENE_PRETRAINED", str(tiny_networks))
        yield


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    paths = {name: directory / f"{name}.safetensors" for name in CONFIGS}
    return {n: read_checkpoint(untrained.save_checkpoint(p, CONFIGS[n])) for n, p in paths.items()}


@pytest.fixture(scope="module")
def models(checkpoints, pretrained_directory):
    return {name: load_model(checkpoint) for name, checkpoint in checkpoints.items()}


def create_images(model, sizes):
    """Return a padded batch of blocky random images. Square views ignore ``sizes``."""
    generator, pixels, view_sizes = torch.Generator().manual_seed(0), [], []
    for backbone in model.describe().backbones.values():
        side = getattr(backbone.view, "side", None)
        view_sizes.append(torch.tensor([(side, side)] * len(sizes) if side else sizes))
        cells = torch.randint(256, (len(sizes), 3, 4, 4), generator=generator).float()
        images = torch.nn.functional.interpolate(
            cells, view_sizes[-1].amax(0).tolist(), mode="bilinear"
        )
        pixels.append(images.permute(0, 2, 3, 1).to(torch.uint8).contiguous())
    return ImageBatch(tuple(pixels), tuple(view_sizes))


def select_image(images, index):
    views = zip(*images, strict=True)
    pixels = [x[index, None, : sizes[index, 0], : sizes[index, 1]] for x, sizes in views]
    return ImageBatch(tuple(pixels), tuple(sizes[index, None] for sizes in images.sizes))


def create_objects(model, counts, *, with_labels, size=4):
    """Return the first ``counts[i]`` of ``BOXES`` for image i, padded to ``size``."""
    width = getattr(model.config, "siglip_width", 384)
    indices = torch.arange(size).expand(len(counts), -1)
    return InputObjects(
        BOXES[indices],
        (indices < torch.tensor(counts)[:, None]).float(),
        torch.cartesian_prod(indices[0], indices[0]).expand(len(counts), -1, -1),
        indices if with_labels else None,
        torch.eye(4, width)[indices] if with_labels else None,
    )


@torch.no_grad()
def predict(model, checkpoint, images, objects=None):
    """Return the outputs of any architecture by name."""
    if "sgdet" not in checkpoint.metadata.tasks:
        outputs = model(images, torch.tensor([[0, 1, 2]] * len(images.pixels[0])))
    else:
        text = tree_map(torch.tensor, build_text_embeddings(checkpoint, 0.5))
        outputs = model(images, text, objects)
    return {name: value for name, value in outputs._asdict().items() if value is not None}


def assert_same_outputs(actual, expected, row=0):
    """Compare image ``row`` of ``actual`` with image 0 of ``expected``, ignoring padding."""
    actual = {name: np.asarray(value)[row] for name, value in actual.items()}
    expected = {name: np.asarray(value)[0] for name, value in expected.items()}
    if "pair_indices" in expected:
        actual, expected = map(remove_padding, (actual, expected))
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=2e-4, rtol=1e-3, err_msg=name)


def remove_padding(outputs):
    """Also sort the pairs by index, since tied scores may come in any order."""
    rows = np.flatnonzero(outputs["triplet_scores"] > 0)
    rows = rows[np.lexsort(outputs["pair_indices"][rows].T)]
    pair_fields = "pair_indices", "predicate_scores", "triplet_scores", "relation_embeddings"
    indices = dict.fromkeys(pair_fields, rows) | {"image_embeddings": slice(None)}
    is_object = outputs["ranking_scores"] > 0
    return {name: x[indices.get(name, is_object)] for name, x in outputs.items()}


def test_every_architecture_has_a_config():
    assert {config["kind"] for config in CONFIGS.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", GRAPH_MODELS)
def test_predictions_are_valid_and_fp32_under_autocast(models, checkpoints, name):
    with torch.autocast("cpu", torch.bfloat16):
        outputs = predict(models[name], checkpoints[name], create_images(models[name], [(64, 96)]))
    assert all(x.dtype in (torch.float32, torch.int64) for x in outputs.values())
    assert all(x.isfinite().all() for x in outputs.values())
    assert (outputs["triplet_scores"].diff() <= 0).all()
    graph = remove_padding({name: x[0].numpy() for name, x in outputs.items()})
    boxes, (subjects, objects) = graph["boxes"], graph["pair_indices"].T
    assert len(subjects) > 1 and (subjects != objects).all()
    assert (boxes >= 0).all() and (boxes <= 1 + 1e-6).all() and (boxes[:, :2] <= boxes[:, 2:]).all()
    assert not torch.equal(outputs["boxes"], outputs["boxes"].bfloat16().float())
    ranking_scores = outputs["ranking_scores"][0].numpy()
    expected = ranking_scores[subjects] * ranking_scores[objects] * graph["predicate_scores"].max(1)
    np.testing.assert_allclose(graph["triplet_scores"], expected, rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("name", CONFIGS)
def test_batched_equals_single(models, checkpoints, name):
    # As in DETR, a trainable trunk's convolutions see the padding, so it gets equal sizes.
    is_padded = CONFIGS[name]["kind"] != "one-stage"
    images = create_images(models[name], [(64, 96), (96, 64) if is_padded else (64, 96)])
    batched = predict(models[name], checkpoints[name], images)
    for row in range(2):
        single = predict(models[name], checkpoints[name], select_image(images, row))
        assert_same_outputs(batched, single, row)


@pytest.mark.parametrize("with_labels", [False, True], ids=["sgcls", "predcls"])
@pytest.mark.parametrize("name", SUPPLIED_BOX_MODELS)
def test_zero_one_and_many_supplied_objects(models, checkpoints, name, with_labels):
    model, counts = models[name], [0, 1, 2, 4]
    images = create_images(model, [(64, 96), (64, 96), (64, 64), (96, 64)])
    objects = create_objects(model, counts, with_labels=with_labels)
    batched = predict(model, checkpoints[name], images, objects)
    assert all(x.isfinite().all() for x in batched.values())
    assert (batched["ranking_scores"] > 0).sum(1).tolist() == counts
    assert (batched["triplet_scores"] > 0).sum(1).tolist()[:3] == [0, 0, 2]
    for row, count in list(enumerate(counts))[1:]:
        objects = create_objects(model, [count], with_labels=with_labels, size=count)
        single = predict(model, checkpoints[name], select_image(images, row), objects)
        assert_same_outputs(batched, single, row)


@pytest.mark.parametrize("name", CONFIGS)
def test_checkpoint_restores_every_stored_tensor(models, checkpoints, name):
    original, loaded = untrained.build_random_model(CONFIGS[name]), models[name].state_dict()
    prefixes = tuple(original.get_pretrained_modules())
    assert models[name].config == original.config
    assert checkpoints[name].metadata == original.describe()
    for key, tensor in original.state_dict().items():
        if key.startswith(prefixes):
            assert key not in checkpoints[name].tensors
        else:
            assert torch.equal(loaded[key], tensor.half().to(tensor.dtype)), key


@pytest.mark.parametrize(
    ("name", "graph_name"),
    [
        # Exporting is slow, so each part occurs once. test_backends.py compares the shipped graphs,
        # which have the dense detector, EASG and the pointer heads, with eager PyTorch.
        # test_open_vocabulary.py exports that architecture, with name lists of several lengths.
        pytest.param("rcnn-motifs", "sgdet", marks=pytest.mark.slow),
        ("dense-freq", "predcls"),
        pytest.param("sgtr", "sgdet", marks=pytest.mark.slow),
        ("ssas", "attend"),
    ],
)
def test_onnx_equals_eager(models, checkpoints, name, graph_name, tmp_path, monkeypatch):
    # With pytest's log handlers attached, torch would serialize a trace of the whole export.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    model, checkpoint, objects = models[name], checkpoints[name], None
    images = create_images(model, [(96, 64)])
    inputs = flatten_fields("text", build_text_embeddings(checkpoint, 0.5))
    if graph_name == "attend":
        inputs = {"query_indices": np.array([[0, 1, 2]])}
    elif graph_name != "sgdet":
        objects = create_objects(model, [3], with_labels=graph_name == "predcls")
        inputs |= {
            key: x.contiguous().numpy() for key, x in flatten_fields("objects", objects).items()
        }
    expected = predict(model, checkpoint, images, objects)

    session = InferenceSession(checkpoint, RuntimeOptions("cpu", precision="fp32"))
    features = session.extract_features(graph_name, [tuple(x[0].numpy() for x in images.pixels)])
    openvino_outputs = session.run_graph(graph_name, inputs | features)
    write_standalone_graph(session.graphs[graph_name], tmp_path / "graph.onnx")
    runtime = onnxruntime.InferenceSession(tmp_path / "graph.onnx")
    arrays = runtime.run(None, {x.name: (inputs | features)[x.name] for x in runtime.get_inputs()})
    onnxruntime_outputs = {x.name: a for x, a in zip(runtime.get_outputs(), arrays, strict=True)}
    prefix = "" if graph_name == "attend" else f"{checkpoint.stages[-1]}."
    expected = {key: x for key, x in expected.items() if prefix + key in openvino_outputs}
    assert len(expected) >= 3
    for outputs in (openvino_outputs, onnxruntime_outputs):
        assert_same_outputs({key: outputs[prefix + key] for key in expected}, expected)


def create_stage(steps, learning_rate):
    return {"steps": steps, "batch_size": 4, "learning_rate": learning_rate, "weight_decay": 0}


_HEAD_STAGES = {"coco": False, "words": "none", "pairs": {"epochs": 0}}
_HEAD_STAGES |= {"photos": create_stage(40, 2e-2)}
_DENSE_STAGES = {"dense": create_stage(60, 2e-2), "rescorer": create_stage(15, 1e-2)}
OVERFITTING_SETTINGS = {
    "dense-easg": _HEAD_STAGES | _DENSE_STAGES,
    "rcnn-motifs": _HEAD_STAGES | {"rcnn": create_stage(2, 1e-3), "photos.tasks": ["predcls"]},
    "open-vocabulary": {"photos": create_stage(40, 1e-2)},
    "rrm": {"triplets": create_stage(120, 1e-2), "freeze_trunk": True},
    "sgtr": {"triplets": create_stage(60, 3e-3)},
}


@pytest.mark.parametrize("name", OVERFITTING_SETTINGS)
def test_overfits_four_images_with_four_predicates(name, blocks, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("relscene.training.stage_runner._embed_names", untrained.embed_names)
    monkeypatch.setattr(OpenVocabularyModel, "create_text_encoder", lambda _: untrained.embed_texts)
    graphs = list(relscene.read_graphs(blocks / "train.jsonl"))[:4]
    graphs = [graph.replace(image=str(blocks / graph.image)) for graph in graphs]
    relscene.write_graphs(tmp_path / "graphs.jsonl", graphs)
    (tmp_path / "recipe.toml").write_text("view_count = 1\ncalibration_image_count = 0")
    config = CONFIGS.get(name, untrained.two_stage(DENSE, EASG))
    settings = {"model": config, "validation_fraction": 0} | OVERFITTING_SETTINGS[name]
    options = {"recipe": tmp_path / "recipe.toml", "settings": settings, "runtime": "torch"}
    result = relscene.train(tmp_path / "graphs.jsonl", tmp_path / "run", **options)
    model = relscene.load(result.path, runtime="torch")
    for graph in graphs:
        is_predcls = name in ("rcnn-motifs", "open-vocabulary")
        objects = {"boxes": graph.boxes, "labels": graph.labels} if is_predcls else {}
        predicted = model.rank(graph.image, **objects)
        assert predicted.predicates[0] == graph.predicates[0]
        if name == "dense-easg":
            assert [predicted.labels[index] for index in predicted.pairs[0]] == ["crate", "pallet"]
            np.testing.assert_allclose(predicted.boxes[predicted.pairs[0]], graph.boxes, atol=8)
