"""A tiny open-vocabulary model with random weights, through the public interface."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from untrained import OPEN_VOCABULARY, save_checkpoint, save_external_detector

import relscene
from relscene.checkpoints.format import read_checkpoint
from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.text_embeddings import embed_texts
from relscene.errors import UsageError
from relscene.inference.backends import RuntimeOptions
from relscene.inference.graphs import flatten_fields
from relscene.inference.label_space import LabelSpaceFactory, NameLists
from relscene.inference.preprocessing import resize_image
from relscene.inference.session import InferenceSession

EAGER = {"runtime": "torch", "device": "cpu"}
BOXES = [[170, 17, 412, 305], [0, 0, 600, 400], [300, 60, 430, 330]]
OWN_NAMES = {
    "object_names": ["Hard_Hat", "工人", "DOGS"],
    "predicate_names": ["Welding", "骑", "upon", "on", "Riding", "rides", "under"],
    "attribute_names": ["RED", "生锈"],
}
# The last list selects the native rows, which are fewer than the built-in ones.
NAME_LISTS = [
    OWN_NAMES,
    {"object_names": ["cup"], "predicate_names": ["near"], "attribute_names": []},
    {"object_names": ["crate", "pallet"], "predicate_names": ["under", "stacked on"]},
]
# Random weights give low scores.
LOW_THRESHOLD = {"threshold": 1e-9}


@pytest.fixture(scope="module")
def checkpoint_path(tiny_networks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("open-vocabulary")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELSCENE_PRETRAINED", str(tiny_networks))
        patch.setenv("RELSCENE_CACHE", str(directory / "cache"))
        yield save_checkpoint(directory / "model.safetensors", OPEN_VOCABULARY)


@pytest.fixture(scope="module")
def model(checkpoint_path):
    return relscene.load(checkpoint_path, **EAGER)


@pytest.fixture(scope="module")
def image(samples):
    return Image.open(samples / "coffee.png").convert("RGB")


@pytest.mark.parametrize("names", NAME_LISTS)
@pytest.mark.parametrize("arguments", [{}, {"boxes": BOXES}], ids=["sgdet", "sgcls"])
def test_output_has_only_the_listed_names_as_given(model, image, names, arguments):
    arguments = arguments | names
    graphs = model.predict(image, **LOW_THRESHOLD, **arguments), model.rank(image, **arguments)
    assert graphs[1].predicates
    for graph in graphs:
        assert set(graph.labels) <= set(names["object_names"])
        assert set(graph.predicates) <= set(names["predicate_names"])
        attributes = {name for item in graph.objects for name in item.attributes}
        assert attributes <= set(names.get("attribute_names", model.attribute_names))


def test_names_of_one_call_equal_names_of_the_model(model, checkpoint_path, image):
    before = model.rank(image)
    restricted = relscene.load(checkpoint_path, **EAGER, **OWN_NAMES)
    assert restricted.rank(image) == model.rank(image, **OWN_NAMES) != before
    assert model.rank(image) == before


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"object_names": "cup"}, "must be a list"),
        ({"object_names": []}, "is empty"),
        ({"predicate_names": ["on", " "]}, "1 to 200 characters"),
        ({"attribute_names": [3]}, "1 to 200 characters"),
        ({"object_names": map(str, range(10_001))}, "the limit is 10,000"),
    ],
)
def test_invalid_list_is_rejected(model, image, names, message):
    with pytest.raises(UsageError, match=message):
        model.predict(image, **names)


@pytest.mark.parametrize("count", [0, 1, 100])
@pytest.mark.parametrize("has_labels", [False, True], ids=["sgcls", "predcls"])
def test_supplied_boxes_all_stay_with_their_features(model, image, count, has_labels):
    boxes = np.random.default_rng(0).integers([0, 0, 200, 200], [190, 190, 400, 400], (count, 4))
    labels = (["man", "扳手"] * count)[:count] if has_labels else None
    graph, objects, relations = model.features(image, boxes=boxes, labels=labels, **LOW_THRESHOLD)
    assert (graph.boxes == boxes).all() and list(graph.labels) == (labels or list(graph.labels))
    assert (objects.shape, relations.shape) == ((count, 48), (len(graph.predicates), 16))
    assert bool(graph.predicates) == (count > 1)


@pytest.mark.parametrize("label", ["man", "Construction_Worker", "children"])
def test_supplied_person_gets_no_color(checkpoint_path, image, label, monkeypatch):
    monkeypatch.setattr("relscene.inference.calibrated_filter._MIN_ATTRIBUTE_SCORE", 0)
    checkpoint = read_checkpoint(checkpoint_path)
    checkpoint.tensors["names.objects_log_priors"][4] = 100  # the network sees only cups
    model = relscene.Model(checkpoint, RuntimeOptions(**EAGER))
    objects = model.predict(image, boxes=BOXES * 2, labels=["cup"] * 3 + [label] * 3).objects
    assert any({"black", "red"} & set(item.attributes) for item in objects[:3])
    assert all(set(item.attributes) <= {"smiling"} for item in objects[3:])


def test_blank_image_has_an_empty_graph(model):
    blank = np.full((40, 60, 3), 200, np.uint8)
    for settings in ({}, {"threshold": 0}, OWN_NAMES):
        assert not model.features(blank, **settings).graph.labels
    assert not model.rank(blank).labels and not model.refer(blank, "person on horse")


def test_refer_follows_the_hierarchy(checkpoint_path, image):
    names = {"object_names": ["man", "person"], "predicate_names": ["riding on", "riding"]}
    model = relscene.load(checkpoint_path, **EAGER, **names)
    graph, matches = model.predict(image), model.refer(image, "person", top=50, threshold=0)
    assert matches and {*map(tuple, graph.boxes.tolist())} <= {x.subject_box for x in matches}
    assert model.refer(image, "person ride person", threshold=0)[0].predicate == "riding"


def test_generic_person_and_logit_adjust_reach_the_output(model, checkpoint_path, image):
    generic = relscene.load(checkpoint_path, **EAGER, generic_person=True, logit_adjust=1)
    arguments = {"boxes": BOXES, "object_names": ["man", "person"]}
    assert set(generic.predict(image, **arguments).labels) == {"person"}
    plain, adjusted = (m.rank(image, predicate_names=["on"]) for m in (model, generic))
    assert adjusted.relation_scores[0] < plain.relation_scores[0]


def test_external_detector_keeps_its_names(checkpoint_path, image, tmp_path):
    detector = save_external_detector(tmp_path)
    model = relscene.load(checkpoint_path, detector=detector, predicate_names=["Near"], **EAGER)
    graph = model.predict(image, **LOW_THRESHOLD)
    assert graph.labels and set(graph.labels) <= {"Pony", "<b>sombrero</b>"}
    assert set(model.rank(image).predicates) == {"Near"}
    with pytest.raises(UsageError, match="cannot be combined with detector"):
        model.predict(image, object_names=["cup"])


def test_threads_with_different_names_do_not_interfere(model, image):
    def rank_with_names(index):
        return model.rank(image, object_names=["cup", f"part {index % 10}"])

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(rank_with_names, range(12))) == [*map(rank_with_names, range(12))]


def test_text_is_encoded_once_unless_the_cache_is_unusable(checkpoint_path, tmp_path, monkeypatch):
    source, batch_sizes = Pretrained(**OPEN_VOCABULARY["siglip_text"]), []

    def encode_tokens(token_embeddings):
        batch_sizes.append(len(token_embeddings))
        vectors = token_embeddings[:, :3].sum(axis=1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def count_encoded_texts():
        batch_sizes.clear()
        vectors = embed_texts(["cup", "\ud800" * 99, "cup"], source, encode_tokens)
        assert vectors.shape == (3, 48) and (vectors[0] == vectors[2]).all()
        return sum(batch_sizes)

    monkeypatch.setenv("RELSCENE_CACHE", str(tmp_path))
    assert [count_encoded_texts(), count_encoded_texts()] == [2, 0]
    next((tmp_path / "text").iterdir()).write_bytes(b"corrupt")
    assert [count_encoded_texts(), count_encoded_texts()] == [1, 0]
    monkeypatch.setenv("RELSCENE_CACHE", os.devnull)  # unwritable even for root
    assert [count_encoded_texts(), count_encoded_texts()] == [2, 2]


@pytest.mark.slow
def test_exported_head_equals_eager_with_other_name_counts(checkpoint_path, image, monkeypatch):
    # With pytest's log handlers attached, torch would serialize a trace of the whole export.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    checkpoint = read_checkpoint(checkpoint_path)
    exported, eager = (
        InferenceSession(checkpoint, RuntimeOptions("cpu", runtime, "fp32"))
        for runtime in ("openvino", "torch")
    )
    views = [resize_image(image, b.view) for b in checkpoint.metadata.backbones.values()]
    features = eager.backend.download(eager.extract_features("sgdet", [tuple(views)]))
    factory = LabelSpaceFactory(checkpoint, eager.backend)
    for names in NAME_LISTS:
        name_lists = factory.default_names.override(*map(names.get, NameLists._fields))
        inputs = features | flatten_fields("text", factory.get_label_space(name_lists).text)
        actual, expected = (session.run_graph("sgdet", inputs) for session in (exported, eager))
        for field in ("label_indices", "ranking_scores", "attribute_scores", "triplet_scores"):
            key = f"final.{field}"
            np.testing.assert_allclose(actual[key], expected[key], 1e-3, 1e-9, err_msg=field)
