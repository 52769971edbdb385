"""Search among images with embeddings. The networks are replaced by synthetic vectors."""

import sqlite3
import zlib
from contextlib import closing
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from relscene import SceneGraph
from relscene.bulk.model_spec import ModelSpec
from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.errors import DataError, UsageError
from relscene.inference.label_space import LabelSpaceFactory
from relscene.inference.model import ImageAnalysis
from relscene.inference.postprocessing import Features
from relscene.inference.triplets import create_empty_predictions
from relscene.search import Changes, postings, reranking, vector_index
from relscene.search.embeddings import EmbeddingSpace
from relscene.text.description_parser import parse_description

CHECKPOINT = read_checkpoint(find_checkpoint("default"))
OBJECTS, PREDICATES = CHECKPOINT.vocabulary.objects, CHECKPOINT.vocabulary.predicates
TEXT_MEAN = CHECKPOINT.tensors["names.objects_mean"].astype(np.float32)
load_space = cache(lambda load=EmbeddingSpace.from_checkpoint: load(CHECKPOINT))


def embed_words(text):
    """Return a unit vector that, like a real text embedding, hardly depends on word order."""
    seeds = (zlib.crc32(word.removesuffix("s").encode()) for word in text.split())
    vector = sum(np.random.default_rng(seed).standard_normal(128) for seed in seeds)
    return (vector / np.linalg.norm(vector) @ load_space().basis[:128]).astype(np.float32)


def analyze_text(text):
    """Predict from "SCENE: SUBJECT PREDICATE OBJECT". Only the scene is in the image embedding."""
    predictions = create_empty_predictions(len(PREDICATES), (768, 1))
    if text != "blank":
        scene, _, triplet = text.partition(": ")
        subject, predicate, target = triplet.split()
        predictions = predictions._replace(
            boxes=np.array([[0, 0, 0.4, 0.9], [0.3, 0.1, 0.9, 0.9]], np.float32),
            label_indices=np.array([OBJECTS.index(subject), OBJECTS.index(target)]),
            object_scores=np.full(2, 0.98),
            ranking_scores=np.full(2, 0.9),
            attribute_scores=np.zeros((2, len(CHECKPOINT.attribute_names))),
            pair_indices=np.array([[0, 1]]),
            predicate_scores=0.9 * (np.array([PREDICATES]) == predicate),
            triplet_scores=np.ones(1),
            object_embeddings=0.3 * np.stack([embed_words(subject), embed_words(target)]),
            relation_embeddings=np.zeros((1, 1)),
            image_embeddings=0.22 * embed_words(scene),
        )
    return ImageAnalysis(Features(SceneGraph(width=100, height=100), None, None), predictions)


@pytest.fixture
def image_directory(monkeypatch, tmp_path, index):
    factory = LabelSpaceFactory(CHECKPOINT, None)
    model = SimpleNamespace(
        is_open_vocabulary=True,
        postprocessor=factory.get_label_space(factory.default_names).postprocessor,
        vocabulary=CHECKPOINT.vocabulary,
        attribute_names=CHECKPOINT.attribute_names,
        analyze_many=lambda sources, *_, **__: (analyze_text(s.decode()) for s in sources),
    )
    encoder = SimpleNamespace(encode_text=embed_words)
    monkeypatch.setattr("relscene.bulk.sources.check_image_header", lambda path: None)
    monkeypatch.setattr("relscene.bulk.model_spec.read_checkpoint", lambda _: CHECKPOINT)
    monkeypatch.setattr("relscene.search.embeddings.SiglipQueryEncoder", lambda _: encoder)
    monkeypatch.setattr(ModelSpec, "load_model", lambda _: model)
    monkeypatch.setattr(EmbeddingSpace, "from_checkpoint", lambda _: load_space())
    texts = {
        "reversed": "dog chasing boy: boy chasing dog",
        "chase": "dog chasing boy: dog chasing boy",
        "carnival": "carnival: man wearing helmet",
        "dogs": "two dog: dog behind dog",
        "man": "man: man holding cup",
        "blank": "blank",
    }
    (image_directory := tmp_path / "images").mkdir()
    for name, text in texts.items():
        (image_directory / f"{name}.jpg").write_text(text)
    assert index.update(image_directory) == Changes(added=6)
    return image_directory


def search_names(index, query, **options):
    return [Path(hit.image).stem for hit in index.search(query, **options)]


def test_embeddings_find_images_and_graphs_rank_them(index, image_directory):
    assert search_names(index, "dog chasing boy", top=1) == ["chase"]
    assert search_names(index, "boy chasing dog", top=1) == ["reversed"]
    assert index.search("dog chasing boy")[0].statements == ["dog.1 chasing boy.1"]
    [hit] = hits = index.search("carnival")
    assert (hit.graph.labels, hit.object_indices, hits.report.unknown_words) == ((), (), ())
    assert [hit.statements for hit in index.search("cup")] == [["cup.1"]]
    assert [hit.object_indices for hit in index.search("two dogs")] == [(0, 1)]
    assert search_names(index, "man without a helmet") == ["man"]
    assert search_names(index, "? holding ?") == ["man"]
    assert search_names(index, "submarine") == []
    assert len(search_names(index, "submarine", threshold=0)) == 5


def test_updates_keep_embeddings_consistent(index, image_directory, graph_file):
    index.update(graph_file)
    assert sorted(search_names(index, "cup")) == ["cup", "man"]
    (image_directory / "carnival.jpg").rename(image_directory / "moved.jpg")
    (image_directory / "man.jpg").write_text("blank")
    assert index.update(image_directory) == Changes(added=1, changed=1, removed=1, unchanged=4)
    assert (search_names(index, "carnival"), search_names(index, "cup")) == (["moved"], ["cup"])
    index.remove(image_directory)
    assert search_names(index, "carnival", threshold=0) == []


def test_few_candidates_suffice_in_built_and_stale_segments(index, image_directory, monkeypatch):
    monkeypatch.setattr(vector_index, "_MEAN_CELL_SIZE", 12)
    monkeypatch.setattr(reranking, "_CANDIDATE_COUNTS", (2, 2))
    for number, name in enumerate([name for name in OBJECTS if name.isalpha()][-60:]):
        (image_directory / f"{number}.jpg").write_text(f"scene{number}: {name} near {name}")
    index.update(image_directory)
    for _ in range(2):
        assert (search_names(index, "carnival"), search_names(index, "cup")[0]) == (
            ["carnival"],
            "man",
        )
        with index._database.open_transaction(write=True) as connection:
            postings.invalidate_segments(connection, [1])  # as a killed update leaves it


def test_upgrade_rebuilds_unreadable_cells(index, image_directory, tmp_path):
    with closing(sqlite3.connect(tmp_path / "index.db")) as connection, connection:
        connection.execute("UPDATE vector_cells SET codes = x'00'")
    with pytest.raises(DataError, match="rebuild it with --upgrade"):
        index.search("carnival")
    index.upgrade()
    assert search_names(index, "carnival") == ["carnival"]


def test_another_text_encoder_is_rejected(index, image_directory, monkeypatch):
    monkeypatch.setattr(load_space(), "encoder_config", "{}")
    (image_directory / "new.jpg").write_text("park: dog on grass")
    with pytest.raises(UsageError, match="another text encoder"):
        index.update(image_directory)
    assert search_names(index, "carnival") == ["carnival"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("A dog on the beach", "a dog on the beach"),
        ("tall worker without a helmet", "tall worker"),
        ("what is the woman holding?", "woman holding something"),
        ("person.1 on sofa, no cats", "person on sofa"),
        ("a black man riding a black horse", "a man riding a black horse"),
    ],
)
def test_prompt_omits_what_the_text_encoder_must_not_judge(query, expected):
    assert reranking.build_prompt(parse_description(query)) == expected
