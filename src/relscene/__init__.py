"""A photo in, a scene graph out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relscene.datasets.model_outputs import from_arrays as from_arrays
    from relscene.drawing.dot import to_dot as to_dot
    from relscene.drawing.matches import draw_attention as draw_attention
    from relscene.drawing.matches import draw_matches as draw_matches
    from relscene.drawing.rendering import draw as draw
    from relscene.drawing.rendering import draw_side_by_side as draw_side_by_side
    from relscene.drawing.svg import to_svg as to_svg
    from relscene.errors import RelsceneError as RelsceneError
    from relscene.export import export_onnx as export_onnx
    from relscene.formats.arrays import to_arrays as to_arrays
    from relscene.formats.graph_file import read_graphs as read_graphs
    from relscene.formats.graph_file import write_graphs as write_graphs
    from relscene.formats.graphml import to_graphml as to_graphml
    from relscene.formats.graphml import to_networkx as to_networkx
    from relscene.formats.label_studio_file import write_label_studio as write_label_studio
    from relscene.formats.prompt import to_prompt as to_prompt
    from relscene.inference.model import Model as Model
    from relscene.inference.model import load as load
    from relscene.search import SearchIndex as SearchIndex
    from relscene.search import draw_hits as draw_hits
    from relscene.structures.graph import SceneGraph as SceneGraph
    from relscene.structures.matches import Match as Match
    from relscene.training import train as train
    from relscene.video import predict_stream as predict_stream
    from relscene.video import predict_video as predict_video
    from relscene.viewer import view as view

# Each is imported on first use, so that a program pays only for the parts it needs.
_LAZY_IMPORTS = {
    "Match": "structures.matches",
    "Model": "inference.model",
    "RelsceneError": "errors",
    "SceneGraph": "structures.graph",
    "SearchIndex": "search",
    "draw": "drawing.rendering",
    "draw_attention": "drawing.matches",
    "draw_hits": "search",
    "draw_matches": "drawing.matches",
    "draw_side_by_side": "drawing.rendering",
    "export_onnx": "export",
    "from_arrays": "datasets.model_outputs",
    "load": "inference.model",
    "predict_stream": "video",
    "predict_video": "video",
    "read_graphs": "formats.graph_file",
    "to_arrays": "formats.arrays",
    "to_dot": "drawing.dot",
    "to_graphml": "formats.graphml",
    "to_networkx": "formats.graphml",
    "to_prompt": "formats.prompt",
    "to_svg": "drawing.svg",
    "train": "training",
    "view": "viewer",
    "write_graphs": "formats.graph_file",
    "write_label_studio": "formats.label_studio_file",
}

if not TYPE_CHECKING:
    __all__ = list(_LAZY_IMPORTS)

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module 'relscene' has no attribute {name!r}")
        return getattr(import_module(f"relscene.{_LAZY_IMPORTS[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
