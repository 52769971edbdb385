"""Box validation, and the conversion of boxes to upright pixels that every reader uses.

The frame of a box is "stored" if its coordinates refer to the pixels as the file encodes them, and
"upright" if they refer to the pixels after the EXIF orientation is applied.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from relscene.datasets.dataset import Dataset, ValidationIssue
from relscene.errors import ImageError
from relscene.formats.image import ImageHeader, apply_exif_orientation, read_header
from relscene.structures.boxes import Floats, Mask
from relscene.structures.graph import SceneGraph

BoxFrame = Literal["stored", "upright"]
BOX_FRAMES = get_args(BoxFrame)
type Size = tuple[int, int]  # width, height
# From an image name and the header of its file, if found, to the header to scale its boxes to
type HeaderResolver = Callable[[str, ImageHeader | None], ImageHeader | None]

_MAX_NORMALIZED_COORDINATE = 1.5  # a normalized box may extend past the image


def find_empty_boxes(boxes: Floats) -> Mask:
    """Return a mask of the boxes with zero or negative width or height."""
    return (boxes[:, 2] <= boxes[:, 0]) | (boxes[:, 3] <= boxes[:, 1])


def find_box_unit_issues(
    graphs: Iterable[SceneGraph], file: Path, start_index: int = 0
) -> Iterator[ValidationIssue]:
    """Yield an issue for each graph whose boxes are fractions of the image size, not pixels."""
    for number, graph in enumerate(graphs, start_index + 1):
        if (
            graph.boxes.max(initial=0) <= _MAX_NORMALIZED_COORDINATE
            and (graph.boxes % 1).any()
            and not any(side and side <= 2 for side in (graph.width, graph.height))
        ):
            cause = "all its boxes are within one pixel; coordinates must be pixels, not fractions"
            item = graph.image or f"graph {number}"
            yield ValidationIssue("box units", file, item, cause, graph.image)


def find_image_header(paths: Iterable[str | Path]) -> ImageHeader | None:
    """Return the header of the first readable image. ``relscene check`` reports unreadable ones."""
    for path in filter(os.path.isfile, paths):
        try:
            return read_header(path)
        except ImageError:
            continue
    return None


def describe_size_mismatch(recorded: tuple[int | None, int | None], header: ImageHeader) -> str:
    """Return the cause of a "wrong size" issue."""
    cause = (
        f"recorded as {recorded[0]} x {recorded[1]}, "
        f"but the image is {header.width} x {header.height}"
    )
    if recorded == _get_stored_size(header):
        cause += " after its EXIF orientation is applied, so its boxes may be rotated"
    return cause


def build_upright_graph(
    build_graph: Callable[[Size], SceneGraph],
    header: ImageHeader,
    recorded_size: Size | None,
    box_frame: BoxFrame | None,
) -> tuple[SceneGraph, str | None]:
    """Build a graph at the size of its image, for the formats that default to stored pixels.

    Also returns the cause of a "wrong size" issue, if ``recorded_size`` fits neither frame.
    """
    sizes = {"stored": _get_stored_size(header), "upright": (header.width, header.height)}
    frame = box_frame or _infer_box_frame(recorded_size, header) or "stored"
    graph = _orient_graph(build_graph(sizes[frame]), header, frame)
    if recorded_size is None or recorded_size in sizes.values():
        return graph, None
    return graph, f"{describe_size_mismatch(recorded_size, header)}; the image's size is used"


def orient_dataset(
    dataset: Dataset, box_frame: BoxFrame | None, default_frame: BoxFrame | None
) -> Dataset:
    """Convert all boxes to the upright frame.

    An image's frame is the first that is known of: ``box_frame``, the one its recorded size
    implies, the one all other recorded sizes imply, and the format's ``default_frame``.
    """
    if box_frame == "upright":
        return dataset
    graphs, issues = dict(enumerate(dataset.graphs)), list(dataset.problems)
    headers, frames = {}, {}
    # Without an option or any recorded size, nothing can override an upright default.
    if not box_frame and default_frame == "upright" and not any(map(_get_size, graphs.values())):
        return dataset
    for index, graph in graphs.items():
        header = find_image_header([dataset.photo(graph)]) if graph.image else None
        if header and header.orientation > 1:
            headers[index], frames[index] = header, _infer_box_frame(_get_size(graph), header)
    if len(inferred_frames := set(filter(None, frames.values()))) == 1:
        [default_frame] = inferred_frames
    for index, header in headers.items():
        graph = graphs[index]
        if frame := box_frame or frames[index] or default_frame:
            graphs[index] = _orient_graph(graph, header, frame)
        elif graph.labels:
            cause = (
                f"has EXIF orientation {header.orientation}, and no recorded size shows whether "
                "its boxes refer to the stored or the upright pixels; give --box-frame stored or "
                "--box-frame upright"
            )
            image = str(graphs.pop(index).image)
            issues.append(
                ValidationIssue("box frame", dataset.path, image, cause, image, fatal=True)
            )
    return replace(dataset, graphs=list(graphs.values()), problems=issues)


def _get_size(graph: SceneGraph) -> Size | None:
    return (graph.width, graph.height) if graph.width and graph.height else None


def _get_stored_size(header: ImageHeader) -> Size:
    is_transposed = header.orientation >= 5
    return (header.height, header.width) if is_transposed else (header.width, header.height)


def _infer_box_frame(size: Size | None, header: ImageHeader) -> BoxFrame | None:
    """Compare portrait with landscape, which also works for annotations of a resized copy."""
    if not size or header.orientation < 5 or size[0] == size[1] or header.width == header.height:
        return None
    return "upright" if (size[0] > size[1]) == (header.width > header.height) else "stored"


def _orient_graph(graph: SceneGraph, header: ImageHeader, frame: BoxFrame) -> SceneGraph:
    if frame == "upright" or header.orientation <= 1:
        return graph
    if size := _get_size(graph):
        width, height = size[::-1] if header.orientation >= 5 else size
        header = replace(header, width=width, height=height)
    boxes = apply_exif_orientation(graph.boxes, header)
    return graph.replace(boxes=boxes, width=header.width, height=header.height)
