"""``Model.predict`` and ``predict_many``, for every kind of image source."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from likeness import assert_alike, statements
from PIL import Image

import relscene
from relscene.errors import ImageError, UsageError
from relscene.evaluation import evaluate

RANKED = {"top": 100, "threshold": 0}
BLANK = np.zeros((4, 4, 3), np.uint8)


@pytest.fixture(scope="module")
def image(image_path):
    return Image.open(image_path).convert("RGB")


@pytest.fixture(scope="module")
def ranked_graph(model, image):
    return model.predict(image, **RANKED)


def test_default_graph_is_short_and_names_the_visible_objects(model, image_path):
    graph = model.predict(image_path)
    assert {"cup", "spoon"} <= set(graph.labels)
    assert any(subject == "cup" and name == "on" for subject, name, _ in statements(graph))
    assert len({frozenset(pair) for pair in graph.pairs.tolist()}) == len(graph.pairs) <= 15
    assert graph.image == str(image_path)


def test_ranked_list_is_full_and_sorted(model, image, ranked_graph):
    assert len(np.unique(ranked_graph.pairs, axis=0)) == len(ranked_graph.pairs) == 100
    assert (np.diff(ranked_graph.relation_scores) <= 0).all()
    assert (ranked_graph.boxes >= 0).all() and (ranked_graph.boxes <= image.size * 2).all()
    multiple = model.predict(image, predicates_per_pair=3, **RANKED)
    assert np.unique(multiple.pairs, axis=0, return_counts=True)[1].max() == 3
    assert set(model.rank(image).relations) >= {*ranked_graph.relations, *multiple.relations[:10]}


def test_logit_adjustment_favors_rare_predicates(image):
    graphs = (
        relscene.load("easg-dense", logit_adjust=x).predict(image, **RANKED) for x in (0, 0.8)
    )
    plain_count, adjusted_count = (len(set(graph.predicates)) for graph in graphs)
    assert adjusted_count > plain_count


def test_every_source_type_gives_the_same_graph(tiny_model, image_path, image, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.png", exif=exif)
    expected = tiny_model.predict(image, **RANKED)
    assert expected.relations
    for source in (
        image_path,
        image_path.read_bytes(),
        np.asarray(image),
        tmp_path / "rotated.png",
    ):
        assert tiny_model.predict(source, **RANKED).replace(image=None) == expected


@pytest.mark.parametrize("size", [(1, 1), (640, 480)])
def test_blank_image_gives_an_empty_graph_that_saves_draws_and_scores(model, tmp_path, size):
    Image.new("RGB", size, "skyblue").save(path := tmp_path / "blank.jpg")
    for graph in (model.predict(path), model.predict(path, **RANKED), model.rank(path)):
        assert (graph.labels, graph.predicates, (graph.width, graph.height)) == ((), (), size)
    relscene.write_graphs(tmp_path / "a.jsonl", [graph])
    assert list(relscene.read_graphs(tmp_path / "a.jsonl")) == [graph]
    assert relscene.draw(path, graph).width > 0
    truth = relscene.SceneGraph(["a", "b"], [[0, 0, 1, 1]] * 2, [[0, 1]], ["on"], image="blank.jpg")
    assert evaluate([truth], [graph], resamples=0).metrics["R@50"] == 0


def test_noise_gives_no_relations(model):
    noise = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
    assert not model.predict(noise).predicates


def test_reduced_jpeg_gives_boxes_in_its_full_size(model, image, ranked_graph, tmp_path):
    image.resize((6000, 4000), Image.Resampling.NEAREST).save(path := tmp_path / "large.jpg")
    graph = model.predict(path, **RANKED)
    assert (graph.width, graph.height) == (6000, 4000)
    scaled = graph.replace(boxes=graph.boxes / 10, width=600, height=400)
    assert_alike(ranked_graph, scaled, iou=0.7, score=0.15, best=2)


def test_batched_equals_single_for_mixed_shapes(tiny_model, samples, image):
    flipped = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    sources = [image, BLANK, samples / "astronaut.png", flipped, BLANK]
    graphs = list(tiny_model.predict_many(sources, batch_size=4, **RANKED))
    assert [bool(graph.labels) for graph in graphs] == [True, False, True, True, False]
    for index in (0, 2, 3):
        assert_alike(tiny_model.predict(sources[index], **RANKED), graphs[index], score=0.001)


def test_concurrent_calls_are_batched(tiny_model, image, monkeypatch):
    session, batch_sizes = tiny_model._session, []
    images = [image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)]
    expected_graphs = [tiny_model.predict(each, **RANKED) for each in images]
    run_detection = session._run_detection

    def record_batch(views, tables):
        batch_sizes.append(len(views))
        return run_detection(views, tables)

    monkeypatch.setattr(session, "_run_detection", record_batch)
    monkeypatch.setattr(session.backend, "default_batch_size", 8)
    with ThreadPoolExecutor(2) as executor, session.scheduler.slots:
        futures = [executor.submit(tiny_model.predict, each, **RANKED) for each in images]
        while len(session.scheduler._requests) < 2 and not any(f.done() for f in futures):
            time.sleep(0.001)
    assert batch_sizes == [2]
    for expected, future in zip(expected_graphs, futures, strict=True):
        assert_alike(expected, future.result(), score=0.001)


def test_prefetching_is_bounded(tiny_model):
    consumed = []
    frames = (consumed.append(index) or BLANK for index in range(1000))
    graphs = tiny_model.predict_many(frames, batch_size=2)
    for yielded_count in range(1, 8):
        next(graphs)
        assert len(consumed) <= yielded_count + 2 * (tiny_model.worker_count + 1)


def test_reused_buffer_is_read_before_it_changes(tiny_model, image):
    def generate_frames():
        yield (frame := np.array(image))
        frame[:] = 0
        yield frame

    first, second = tiny_model.predict_many(generate_frames(), **RANKED)
    assert first.labels and not second.labels


def test_unreadable_image_is_raised_in_order_or_passed_to_on_error(tiny_model):
    sources, errors = [BLANK, b"not an image", BLANK], []
    graphs = tiny_model.predict_many(sources, batch_size=3)
    assert next(graphs).width == 4
    with pytest.raises(ImageError):
        next(graphs)
    assert len(list(tiny_model.predict_many(sources, on_error=errors.append))) == 2
    assert len(errors) == 1


def test_images_before_an_iterator_error_are_finished(tiny_model):
    def generate_frames():
        yield from [BLANK] * 3
        raise EOFError

    graphs = []
    with pytest.raises(EOFError):
        graphs.extend(tiny_model.predict_many(generate_frames(), batch_size=2))
    assert len(graphs) == 3


def test_image_path_is_absolute(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (4, 4)).save("a.png")
    assert (tmp_path / "elsewhere" / tiny_model.predict("a.png").image).samefile("a.png")


@pytest.mark.parametrize(
    "options",
    [{"top": 0}, {"top": 1.5}, {"threshold": 30}, {"threshold": "1"}, {"predicates_per_pair": 0}],
)
def test_invalid_option_is_named(tiny_model, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        tiny_model.predict_many([], **options)


def test_predict_many_rejects_a_single_image(tiny_model):
    with pytest.raises(UsageError, match="call predict"):
        tiny_model.predict_many("a.jpg")
