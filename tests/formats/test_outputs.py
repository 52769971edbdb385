"""The Python functions that convert a graph to another format."""

import base64
import io
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import networkx
import numpy as np
import pytest
from PIL import Image

from relscene import draw, to_arrays, to_dot, to_graphml, to_networkx, to_prompt, to_svg
from relscene.errors import DataError, UsageError
from relscene.markup import escape_control_characters
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary

SVG = "{http://www.w3.org/2000/svg}"
GRAPH = SceneGraph(
    ["person", "horse", "person"],
    [[10, 20, 200.4, 400], [5, 150, 420, 470], [500, 0, 640, 300]],
    [[0, 1], [0, 1], [2, 0]],
    ["ride", "on", "next to"],
    object_scores=[0.97, 0.95, 0.5],
    relation_scores=[0.82, 0.6, 0.4],
    image="a.jpg",
    width=640,
    height=480,
)
UNSAFE_NAMES = [
    '"]; x [a="',
    "<script>a</script>",
    "=SUM(A1)",
    "照片",
    "a\x1b\0\nb",
    "\\N &lt;\\",
    "\udce9",
]
UNSAFE_GRAPH = SceneGraph(
    UNSAFE_NAMES,
    [[40 * i, 0, 40 * i + 30, 30] for i in range(len(UNSAFE_NAMES))],
    [[i, (i + 1) % len(UNSAFE_NAMES)] for i in range(len(UNSAFE_NAMES))],
    UNSAFE_NAMES,
    image=UNSAFE_NAMES[1] + UNSAFE_NAMES[4],
)
ESCAPED_NAMES = {
    escape_control_characters(name) + number for name in UNSAFE_NAMES for number in ("", ".1")
}


def extract_texts(svg):
    return {element.text for element in ElementTree.fromstring(svg).iter(f"{SVG}text")}


def test_prompt_numbers_only_repeated_labels():
    assert to_prompt(GRAPH) == (
        "Objects [x1,y1,x2,y2 in pixels of 640x480]: "
        "person.1 [10,20,200,400]; horse [5,150,420,470]; person.2 [500,0,640,300]\n"
        "Relations: person.1 riding horse; person.1 on horse; person.2 next to person.1"
    )
    assert to_prompt(GRAPH.keep_objects([0, 1]).keep_relations([0]), boxes=False, scores=True) == (
        "Objects: person (0.97); horse (0.95)\nRelations: person riding horse (0.82)"
    )
    assert to_prompt(SceneGraph()) == "Objects: none\nRelations: none"


def test_prompt_quotes_unsafe_labels():
    objects, relations = to_prompt(UNSAFE_GRAPH, boxes=False).split("\n")
    assert objects.isprintable() and relations.isprintable()
    assert objects.startswith(r'Objects: "\"]; x [a=\""; "<script>a</script>"; "=SUM(A1)"; 照片; ')


def test_networkx_and_graphml_are_equivalent():
    network, parsed = to_networkx(GRAPH), networkx.parse_graphml(to_graphml(GRAPH))
    assert network.graph == {"image": "a.jpg", "image_width": 640, "image_height": 480}
    assert network.nodes[2]["name"] == "person.2" and network.nodes[0]["x2"] == 200.4
    assert network[0][1][0] == {"label": "riding", "predicate": "ride", "score": 0.82}
    assert [a for _, a in parsed.nodes.data()] == [
        a | network.graph for _, a in network.nodes.data()
    ]
    edges = [(f"n0_{s}", f"n0_{o}", attributes) for s, o, attributes in network.edges.data()]
    assert list(parsed.edges.data()) == edges and parsed.is_directed() and len(edges) == 3


def test_graphml_merges_graphs_and_escapes_names():
    parsed = networkx.parse_graphml(to_graphml([GRAPH, SceneGraph(), UNSAFE_GRAPH]))
    assert networkx.number_weakly_connected_components(parsed) == 2
    assert [label for _, label in parsed.nodes.data("label")][3:] == list(
        map(escape_control_characters, UNSAFE_NAMES)
    )
    assert parsed.nodes["n2_0"]["image"] == escape_control_characters(UNSAFE_GRAPH.image)


def test_missing_networkx_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "networkx", None)
    with pytest.raises(UsageError, match=r"\.\[networkx\]"):
        to_networkx(GRAPH)


def test_dot_escapes_graphviz_syntax():
    text = to_dot(UNSAFE_GRAPH)
    assert r'label="\"]; x [a=\".1"' in text and r'label="\\N &amp;lt;\\"' in text
    assert text.replace("\n", "").isprintable() and text.count(" -> ") == len(UNSAFE_NAMES)


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_renders_names_verbatim():
    text = to_dot([UNSAFE_GRAPH, SceneGraph(image="empty.jpg")])
    result = subprocess.run(["dot", "-Tsvg"], input=text.encode(), capture_output=True, check=True)
    assert extract_texts(result.stdout) == ESCAPED_NAMES | {
        escape_control_characters(UNSAFE_GRAPH.image),
        "empty.jpg",
        "nothing found",
    }


def test_svg_matches_draw_and_embeds_image():
    image = Image.new("RGB", (64, 48), "red")
    root = ElementTree.fromstring(svg := to_svg(GRAPH, image))
    assert (int(root.get("width")), int(root.get("height"))) == draw(image, GRAPH).size
    link = root.find(f"{SVG}image").get("{http://www.w3.org/1999/xlink}href")
    embedded = Image.open(
        io.BytesIO(base64.b64decode(link.removeprefix("data:image/jpeg;base64,")))
    )
    assert embedded.getpixel((9, 9))[0] > 250
    expected = {"person.1", "person.2", "horse.1", "riding,", "on", "next to"}
    assert extract_texts(svg) == extract_texts(
        to_svg(GRAPH)
    ) == expected and "<image" not in to_svg(GRAPH)
    assert extract_texts(to_svg(SceneGraph())) == {"No objects or relations"}


def test_svg_escapes_names():
    svg = to_svg(UNSAFE_GRAPH, Image.new("RGB", (320, 40)))
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(svg).iter()}
    assert extract_texts(svg) == ESCAPED_NAMES and tags <= {
        "svg",
        "rect",
        "image",
        "text",
        "polyline",
        "polygon",
    }


def test_arrays_use_vocabulary_indices():
    default = to_arrays(GRAPH)
    assert (
        default.edge_index.tolist() == [[0, 0, 2], [1, 1, 0]] and default.edge_index.flags.writeable
    )
    assert tuple(default.predicate_names[index] for index in default.edge_type) == GRAPH.predicates
    shared = to_arrays(GRAPH, Vocabulary(["sky", "person", "horse"], ["on", "next to", "riding"]))
    assert (shared.node_type.tolist(), shared.edge_type.tolist()) == ([1, 2, 1], [2, 0, 1])
    with pytest.raises(DataError, match="lacks the predicate 'ride'"):
        to_arrays(GRAPH, Vocabulary(["person", "horse"], ["on"]))
    empty = to_arrays(SceneGraph())
    assert empty.edge_index.shape == (2, 0) and empty.edge_type.dtype == np.int64


def test_attributes_are_in_every_output():
    graph = GRAPH.replace(attributes=[["young", "smiling"], ["black, white"], []])
    assert str(graph).startswith("young smiling person.1 riding black, white horse.1  0.82")
    assert to_prompt(graph, boxes=False).startswith(
        'Objects: person.1 (young, smiling); horse ("black, white"); person.2\n'
    )
    nodes = to_networkx(graph).nodes
    assert nodes[0]["attributes"] == ["young", "smiling"] and "attributes" not in nodes[2]
    parsed = networkx.parse_graphml(to_graphml([GRAPH, graph]))
    assert parsed.nodes["n1_0"]["attributes"] == "young, smiling"
    assert "attributes" not in to_graphml(GRAPH)
    assert 'label="young, smiling person.1"' in to_dot(graph)
    assert "young, smiling person.1" in extract_texts(to_svg(graph))
    arrays = to_arrays(graph)
    assert arrays.attribute_names == ("black, white", "smiling", "young")
    assert arrays.node_attributes.tolist() == [[0, 1, 1], [1, 0, 0], [0, 0, 0]]
    with pytest.raises(DataError, match="lacks the attribute 'smiling'"):
        to_arrays(graph, attribute_names=["young"])


@pytest.mark.parametrize("character", "\u202f\u00a0\u3000\u200c\u200d\u200f")
def test_unicode_spaces_and_joiners_are_not_escaped(character):
    name = f"a{character}b"
    graph = SceneGraph([name], [[0, 0, 9, 9]])
    assert all(name in convert(graph) for convert in (str, to_prompt, to_dot, to_svg, to_graphml))


def test_bidirectional_overrides_and_xml_noncharacters_are_escaped():
    assert escape_control_characters("\u202e\u2028\x9b\uffff") == r"\u202e\u2028\x9b\uffff"
