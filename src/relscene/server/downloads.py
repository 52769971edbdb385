"""The file formats in which the web page exports an image and its graph."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TextIO

from relscene.drawing.dot import to_dot
from relscene.drawing.rendering import draw
from relscene.drawing.svg import to_svg
from relscene.formats.coco_file import dump_coco
from relscene.formats.csv_file import ENCODING, dump_csv
from relscene.formats.graph_file import to_line
from relscene.formats.graphml import to_graphml
from relscene.formats.prompt import to_prompt
from relscene.structures.graph import SceneGraph
from relscene.viewer import view


class DownloadFormat(NamedTuple):
    """One export format. ``render`` takes the image file's content and the graph."""

    title: str
    suffix: str
    render: Callable[[bytes, SceneGraph], str | bytes]


def _render_png(image: bytes, graph: SceneGraph) -> bytes:
    draw(image, graph).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def _dump_graph(dump: Callable[[TextIO, list[SceneGraph], Path], None], graph: SceneGraph) -> str:
    dump(buffer := io.StringIO(), [graph], Path("the download"))
    return buffer.getvalue()


DOWNLOAD_FORMATS = {
    "jsonl": DownloadFormat("Graph file", ".jsonl", lambda _, graph: to_line(graph)),
    "png": DownloadFormat("Picture", ".graph.png", _render_png),
    "html": DownloadFormat("Web page", ".html", lambda image, graph: view(image, graph).html),
    "svg": DownloadFormat("Vector picture", ".svg", lambda image, graph: to_svg(graph, image)),
    "prompt": DownloadFormat("Text for a prompt", ".txt", lambda _, graph: f"{to_prompt(graph)}\n"),
    "csv": DownloadFormat(
        "Table", ".csv", lambda _, graph: _dump_graph(dump_csv, graph).encode(ENCODING)
    ),
    "coco": DownloadFormat("COCO", ".json", lambda _, graph: _dump_graph(dump_coco, graph)),
    "graphml": DownloadFormat("GraphML", ".graphml", lambda _, graph: to_graphml(graph)),
    "dot": DownloadFormat("Graphviz", ".dot", lambda _, graph: to_dot(graph)),
}
