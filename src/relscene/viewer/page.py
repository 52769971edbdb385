"""The viewer as a standalone HTML page that needs no other file and no network."""

import base64
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any

from relscene.errors import ImageError, UsageError
from relscene.formats.image import ImageSource
from relscene.markup import Html, build_document, build_element, escape_control_characters
from relscene.structures.graph import SceneGraph
from relscene.viewer.previews import encode_preview
from relscene.viewer.view_model import build_view_models

logger = logging.getLogger(__name__)

MAX_IMAGES = 200
STATIC_DIRECTORY = Path(__file__).with_name("static")

# In dependency order. They are concatenated, so they share one scope.
_MODULE_NAMES = ("dom", "image_view", "diagram", "lists", "scene_view", "standalone")
_MODULE_SYNTAX = re.compile(r"^import .*;\n|^export ", re.MULTILINE)
# The iframe isolates the page's scripts from the notebook, and the notebook's styles from the page.
_IFRAME_ATTRIBUTES = (
    'title="Scene graph" sandbox="allow-scripts allow-downloads" width="100%" height="660" '
    'style="box-sizing:border-box;border:1px solid #8884;border-radius:8px;resize:vertical"'
)


@dataclass(frozen=True)
class View:
    """A page that renders in a notebook. ``html`` is the complete document."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return f'<iframe {_IFRAME_ATTRIBUTES} srcdoc="{escape(self.html)}"></iframe>'


def view(photo: ImageSource | None, graph: SceneGraph) -> View:
    """Return the viewer for a notebook. If ``photo`` is None, the background is blank."""
    if not isinstance(graph, SceneGraph):
        raise UsageError(f"view(photo, graph): graph is a {type(graph).__name__}, not a SceneGraph")
    path = Path(photo if isinstance(photo, str | os.PathLike) else graph.image or "")
    preview = {} if photo is None else encode_preview(photo)
    return View(_render_page([_build_entry(path.name, preview, graph)]))


def build_graph_view(graph: SceneGraph) -> View:
    """Return the viewer of ``graph``, with its image if ``graph.image`` is an absolute path."""
    path = Path(graph.image or "")
    preview = _try_encode_preview(path) if path.is_absolute() and os.path.isfile(path) else {}
    return View(_render_page([_build_entry(path.name, preview, graph)]))


def as_html(items: Iterable[tuple[Path, SceneGraph]]) -> str:
    """Return one page for up to ``MAX_IMAGES`` images. It contains no absolute paths.

    An unreadable image is logged, and its boxes are drawn on a blank background.
    """
    items = list(islice(items, MAX_IMAGES + 1))
    if len(items) > MAX_IMAGES:
        raise UsageError(
            f"one HTML page holds at most {MAX_IMAGES} images; write several, or a graph file"
        )
    paths = [Path(os.path.abspath(path)) for path, _ in items]
    return _render_page(
        [
            _build_entry(_shorten_path(path, paths), _try_encode_preview(source), graph)
            for path, (source, graph) in zip(paths, items, strict=True)
        ]
    )


def _shorten_path(path: Path, paths: list[Path]) -> str:
    """Return the shortest suffix of ``path`` that no other of ``paths`` has: usually its name."""
    others, length = set(paths) - {path}, 1
    while length < len(path.parts) - 1 and any(
        other.parts[-length:] == path.parts[-length:] for other in others
    ):
        length += 1
    return "/".join(path.parts[-length:])


def _try_encode_preview(path: Path) -> dict[str, Any]:
    try:
        return encode_preview(path)
    except ImageError as error:
        logger.warning("%s", error)
        return {}


def _build_entry(name: str, preview: dict[str, Any], graph: SceneGraph) -> dict[str, Any]:
    max_x, max_y = graph.boxes[:, 2:].max(axis=0, initial=1).tolist()
    size = {
        "width": graph.width or preview.get("width", max_x),
        "height": graph.height or preview.get("height", max_y),
    }
    [scene] = build_view_models([graph.replace(image=name or None)])
    return {
        "name": escape_control_characters(name) or "Scene graph",
        "image": preview | size,
        "scene": scene,
    }


def _render_page(entries: list[dict[str, Any]]) -> str:
    modules = ((STATIC_DIRECTORY / f"{name}.js").read_text("utf-8") for name in _MODULE_NAMES)
    script = _MODULE_SYNTAX.sub("", "\n".join(modules))
    style = (STATIC_DIRECTORY / "viewer.css").read_text("utf-8")
    policy = (
        "default-src 'none'; img-src data:; "
        f"script-src {_compute_csp_hash(script)}; style-src {_compute_csp_hash(style)}"
    )
    title = entries[0]["name"] if len(entries) == 1 else f"{len(entries)} scene graphs"
    # With "<" escaped, no label can close the script element.
    entries_json = json.dumps(entries, separators=(",", ":")).replace("<", "\\u003c")
    body = (
        build_element("noscript", "This page needs JavaScript."),
        build_element("script", Html(entries_json), type="application/json", id="entries"),
        build_element("script", Html(script), type="module"),
    )
    return build_document(title, style, policy, body)


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
