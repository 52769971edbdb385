import io
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from PIL import Image

from relscene import SceneGraph, SearchIndex, write_graphs
from relscene.errors import ModelError, UsageError
from relscene.formats.image import load_image
from relscene.server import Settings, create_app
from relscene.server.model_registry import ModelRegistry
from relscene.server.sockets import create_listener, create_server, get_server_url
from relscene.structures.description import QueryReport, QueryResults
from relscene.structures.matches import Match
from relscene.structures.vocabulary import Vocabulary

MARKUP_NAME = '</script><img src=x onerror="window.injected=1">\'人'
RIDER_GRAPH = SceneGraph(
    ["person", "horse", "hat"],
    [[150, 20, 250, 200], [60, 120, 360, 290], [180, 20, 220, 50]],
    [[0, 1], [0, 2]],
    ["ride", "wear"],
    object_scores=[0.9, 0.9, 0.8],
    relation_scores=[0.8, 0.4],
    attributes=[[], ["brown", "tall"], []],
    width=400,
    height=300,
)
PERSON_BOX, HORSE_BOX, HAT_BOX = (each.box for each in RIDER_GRAPH.objects)
REFER_RESULTS = {
    "person wearing hat": (
        QueryReport("person wearing hat"),
        [Match("person", "wear", "hat", PERSON_BOX, HAT_BOX, 0.4)],
    ),
    "two brown ponies riding today": (
        QueryReport("2 brown pony riding", {"pony": ["horse", MARKUP_NAME]}, (), ("today",)),
        [
            Match("horse", "ride", None, box, None, 0.9, subject_attributes=("brown",))
            for box in (HORSE_BOX, HAT_BOX)
        ],
    ),
    "blorp": (QueryReport("blorp", unknown_words=("blorp",)), []),
}


class FakeModel:
    """Predicts the same graph for every image. ``predict`` blocks while ``unblocked`` is clear."""

    card = SimpleNamespace(description="A fake model", terms="")
    vocabulary = Vocabulary(["person", "horse", "hat", "dog"], ["ride", "wear", "hold"])
    attribute_names = ()
    default_threshold = 0.2

    def __init__(self, graph=RIDER_GRAPH, stages=("final",), tasks=("sgdet", "refer")):
        self.graph, self.stages, self.tasks = graph, stages, tasks
        self.is_open_vocabulary = stages == ("final",)
        self.unblocked, self.called = threading.Event(), threading.Event()
        self.unblocked.set()

    def predict(self, image, *, top=15, threshold=default_threshold, **options):
        self.options = options
        if "sgdet" not in self.tasks:
            raise UsageError("this model only supports refer")
        self.called.set()
        assert self.unblocked.wait(60)
        decoded = load_image(image)
        graph = self.graph.replace(width=decoded.width, height=decoded.height)
        return graph.keep_relations((graph.relation_scores >= threshold).nonzero()[0][:top])

    def predict_stages(self, image, **options):
        refined = self.predict(image, **options)
        rough = refined.replace(predicates=["on", *refined.predicates[1:]])
        return {"rough": rough, "refined": refined}

    def refer(self, image, query, **options):
        self.options = options
        report, matches = REFER_RESULTS.get(query, (QueryReport(query), []))
        return QueryResults(matches, report)


def load_corrupt_model():
    raise ModelError("its weights are corrupt")


@pytest.fixture
def rider_graph():
    return RIDER_GRAPH


@pytest.fixture
def markup_name():
    return MARKUP_NAME


@pytest.fixture
def fake_models():
    markup_graph = RIDER_GRAPH.replace(
        labels=[MARKUP_NAME, "horse", "hat"],
        predicates=[MARKUP_NAME, "wear"],
        attributes=[[], [MARKUP_NAME], []],
    )
    models = {
        "plain": FakeModel(),
        "staged": FakeModel(stages=("rough", "refined")),
        "refer_only": FakeModel(tasks=("refer",)),
        "markup": FakeModel(markup_graph),
    }
    loaders = {name: lambda model=model: model for name, model in models.items()}
    return SimpleNamespace(
        **models, registry=ModelRegistry(loaders | {"corrupt": load_corrupt_model})
    )


@pytest.fixture(scope="session")
def image():
    """The content of a 400 x 300 JPEG file."""
    Image.radial_gradient("L").resize((400, 300)).convert("RGB").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.fixture
def index_path(tmp_path, image):
    """An index of an image in its directory, one outside, a symlink to that, and a text file."""
    directory = tmp_path / "collection"
    directory.mkdir()
    for path in (directory / "inside.jpg", tmp_path / "outside.jpg"):
        path.write_bytes(image)
    (directory / "link.jpg").symlink_to(tmp_path / "outside.jpg")
    (directory / "notes.txt").write_text("private")
    names = ["inside.jpg", "../outside.jpg", "link.jpg", "notes.txt"]
    write_graphs(directory / "graphs.jsonl", [RIDER_GRAPH.replace(image=name) for name in names])
    with SearchIndex(directory / "photos.db") as index:
        index.update(directory / "graphs.jsonl")
    return directory / "photos.db"


@pytest.fixture
def create_client(fake_models):
    """A factory of in-process clients, each with its own application."""
    with ExitStack() as stack:

        def create_test_client(registry=fake_models.registry, **settings):
            app = create_app(registry, Settings(**settings))
            return stack.enter_context(TestClient(app, "http://localhost:8000"))

        yield create_test_client


@pytest.fixture
def start_server(fake_models):
    """A function that starts a server on a free loopback port and returns its URL."""
    with ExitStack() as stack:

        def start_server_thread(**settings):
            listener = stack.enter_context(create_listener("127.0.0.1", 0))
            server = create_server(create_app(fake_models.registry, Settings(**settings)))
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return get_server_url(listener)

        yield start_server_thread
