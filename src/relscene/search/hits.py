"""Search results, and their formatting as text, JSON and a contact sheet."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from relscene.errors import ImageError, UsageError
from relscene.formats.graph_file import to_record
from relscene.markup import escape_control_characters
from relscene.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

MAX_DRAWN_HITS = 100
_TILE_SIZE, _PLACEHOLDER_COLOR = 400, "#eef1f5"


@dataclass(frozen=True)
class Hit:
    """A matching image. ``graph`` is the matched subgraph, with nodes and triplets in query
    order. ``source`` is the indexed image or graph file. ``object_indices`` are the objects of
    ``graph`` that the query names.
    """

    score: float
    graph: SceneGraph
    source: Path
    object_indices: tuple[int, ...] = ()

    @property
    def image(self) -> str | None:
        """The absolute image path, or None if the graph has no ``image``."""
        return self.graph.image

    @property
    def statements(self) -> list[str]:
        """The matched triplets, then the other matched objects, as in ``str(graph)``."""
        objects = zip(self.graph.attributes, self.graph.node_names, strict=True)
        names = [" ".join([*words, name]) for words, name in objects]
        unrelated = [name for index, name in enumerate(names) if index not in self.graph.pairs]
        return self.graph.format_relations(names) + unrelated

    def to_record(self) -> dict[str, Any]:
        """Return the graph file record, with the hit's ``score`` and ``object_indices``."""
        return {"score": self.score, "object_indices": list(self.object_indices)} | to_record(
            self.graph
        )

    def __str__(self) -> str:
        location = self.image or f"(a graph in {self.source})"
        return escape_control_characters(
            f"{self.score:.2f}  {location}  {', '.join(self.statements)}".rstrip()
        )


def draw_hits(hits: Sequence[Hit], *, title: str = "") -> Image.Image:
    """Return a contact sheet of the first 100 hits, with the matched boxes.

    An unreadable image is logged, and its boxes are drawn on a gray background.
    """
    from relscene.drawing.contact_sheet import draw_contact_sheet

    if not hits:
        raise UsageError("there are no hits to draw")
    return draw_contact_sheet(_draw_tiles(hits[:MAX_DRAWN_HITS]), title=title, size=_TILE_SIZE)


def _draw_tiles(hits: Sequence[Hit]) -> Iterator[tuple[Image.Image, str]]:
    from relscene.drawing.rendering import draw_boxes

    for rank, hit in enumerate(hits, 1):
        name = escape_control_characters(Path(hit.image or hit.source).name)
        try:
            if hit.image is None:
                raise ImageError(f"a graph in {hit.source} has no image name")
            tile = draw_boxes(hit.image, hit.graph, size=_TILE_SIZE)
        except ImageError as error:
            logger.warning("%s", error)
            tile, name = _draw_placeholder(hit.graph), f"{name} (no image)"
        lines = [
            f"{rank}.  {name}  {hit.score:.2f}",
            *map(escape_control_characters, hit.statements),
        ]
        yield tile, "\n".join(lines)


def _draw_placeholder(graph: SceneGraph) -> Image.Image:
    from relscene.drawing.rendering import draw_boxes

    right, bottom = graph.boxes[:, 2:].max(axis=0, initial=1).clip(1, 1e9).tolist()
    width, height = graph.width or right, graph.height or bottom
    scale = _TILE_SIZE / max(width, height)
    background = Image.new(
        "RGB", (int(width * scale) + 1, int(height * scale) + 1), _PLACEHOLDER_COLOR
    )
    return draw_boxes(background, graph.replace(width=width, height=height), size=_TILE_SIZE)
