"""The visualizations: boxes on the image, alone or beside the node-link diagram."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import dist

import numpy as np
from PIL import Image

from relscene.drawing.canvas import Canvas
from relscene.drawing.diagram import Diagram, compute_layout
from relscene.drawing.figure import Figure, Surface
from relscene.drawing.label_placement import position_labels
from relscene.drawing.legend import Legend, make_legend, make_matching_legends
from relscene.drawing.shapes import Rect, Size
from relscene.drawing.text import make_display_names, measure_text
from relscene.errors import UsageError
from relscene.formats.image import DecodedImage, ImageSource, load_image
from relscene.structures.boxes import Floats, area
from relscene.structures.graph import SceneGraph

WHITE, TEXT_COLOR, MUTED_COLOR, _PADDING_COLOR = "#ffffff", "#1f2937", "#6b7280", "#eef1f5"
_TITLE_FONT_SIZE, _NODE_FONT_SIZE, _EDGE_FONT_SIZE = 26, 19, 18
_LABEL_FONT_SIZE = _NOTE_FONT_SIZE = 16
_LINE_HEIGHT, _NOTE_HEIGHT, _MARGIN = 22, 36, 24
_GAP = 40  # between the image and the diagram
_MAX_IMAGE_WIDTH, _MIN_IMAGE_HEIGHT, _MAX_IMAGE_HEIGHT = 1000, 620, 900
_PANORAMA_ASPECT_RATIO, _PANORAMA_WIDTH = 2.3, 1500  # a panorama is drawn above the diagram
_STACKED_IMAGE_SIZE = 760, 560
_MIN_FRAME_SIZE = 160, 80  # a smaller image is padded, so that its labels fit


def draw(photo: ImageSource, graph: SceneGraph) -> Image.Image:
    """Draw the image with its boxes, beside a node-link diagram in the same colors.

    A large graph is truncated to its first relations, and a note gives the counts.
    """
    return rasterize_figure(build_graph_figure(photo, graph, prepare_legend(make_legend(graph))))


def draw_side_by_side(photo: ImageSource, graphs: Mapping[str, SceneGraph]) -> Image.Image:
    """Draw several graphs of one image in a row, with the keys of ``graphs`` as titles."""
    if not graphs:
        raise UsageError("there are no graphs to draw")
    columns = [
        rasterize_figure(build_graph_figure(photo, graph, prepare_legend(legend), stacked=True))
        for graph, legend in zip(
            graphs.values(), make_matching_legends(graphs.values()), strict=True
        )
    ]
    size = sum(column.width for column in columns), max(column.height for column in columns)
    output, left = Image.new("RGB", (size[0], size[1] + _NOTE_HEIGHT), WHITE), 0
    for title, column in zip(make_display_names(graphs).values(), columns, strict=True):
        output.paste(column, (left, _NOTE_HEIGHT))
        center = left + column.width / 2, (_NOTE_HEIGHT + _MARGIN) / 2
        Canvas(output).draw_text(center, title, _TITLE_FONT_SIZE, TEXT_COLOR, bold=True)
        left += column.width
    return output


def draw_boxes(photo: ImageSource, graph: SceneGraph, *, size: int = 900) -> Image.Image:
    """Draw the image with labeled boxes, ``size`` pixels on its longer side.

    Colors are those of ``draw``. If objects are omitted, a note gives the counts.
    """
    if size < 1:
        raise UsageError(f"size must be a positive number of pixels, not {size}")
    legend = prepare_legend(make_legend(graph, boxes_only=True))
    counts = len(legend.names), len(graph.labels)
    note = "Showing {} of {} objects".format(*counts) if counts[0] < counts[1] else ""
    font_size = max(min(size // 45, _LABEL_FONT_SIZE), size // 90, 12)
    image, labels = load_image(photo, detail=size), legend.descriptions
    figure = build_box_figure(image, graph, legend, labels, (size, size), font_size, note)
    return rasterize_figure(figure)


def rasterize_figure(figure: Figure) -> Image.Image:
    """Draw ``figure`` on a new image."""
    output = Image.new("RGB", figure.size, WHITE)
    figure.draw_on(Canvas(output))
    return output


def prepare_legend(legend: Legend, *, any_font: bool = False) -> Legend:
    """Return ``legend`` with display names. See ``make_display_names`` for ``any_font``."""
    phrases, attributes = (
        make_display_names((text for texts in lists for text in texts), any_font=any_font)
        for lists in (legend.phrases.values(), legend.attributes)
    )
    names = make_display_names(legend.names, any_font=any_font)
    return replace(
        legend,
        names=[names[name] for name in legend.names],
        attributes=[[attributes[text] for text in texts] for texts in legend.attributes],
        # Without the commas, "on" above "covering" would read as one phrase.
        phrases={
            pair: [*(f"{phrases[line]}," for line in lines[:-1]), phrases[lines[-1]]]
            for pair, lines in legend.phrases.items()
        },
    )


def build_graph_figure(
    source: ImageSource | None, graph: SceneGraph, legend: Legend, *, stacked: bool = False
) -> Figure:
    """Lay out the diagram of a prepared ``legend``, beside the image unless ``source`` is None.

    ``stacked`` puts a smaller image above the diagram, regardless of its aspect ratio.
    """
    image = None if source is None else load_image(source, detail=_MAX_IMAGE_HEIGHT)
    is_above = stacked or bool(image and image.width > _PANORAMA_ASPECT_RATIO * image.height)
    wide_width = _STACKED_IMAGE_SIZE[0] if stacked else _PANORAMA_WIDTH
    diagram = compute_layout(
        [measure_text(text, _NODE_FONT_SIZE) + 28 for text in legend.descriptions],
        {pair: _measure_edge_label(lines) for pair, lines in legend.phrases.items()},
        (wide_width, 450) if is_above else (440, _MAX_IMAGE_HEIGHT),
    )
    note = _format_note(legend)
    width = max(diagram.size[0], measure_text(note, _NOTE_FONT_SIZE), 240)
    height = diagram.size[1] + _NOTE_HEIGHT * bool(note)

    image_height = min(max(height, _MIN_IMAGE_HEIGHT), _MAX_IMAGE_HEIGHT)
    image_width = _PANORAMA_WIDTH if is_above else _MAX_IMAGE_WIDTH
    max_size = _STACKED_IMAGE_SIZE if stacked else (image_width, image_height)
    boxes = build_box_figure(image, graph, legend, legend.names, max_size) if image else None
    # (x, y) is the top center of the diagram.
    if boxes is None:
        size, image_origin, x, y = (width, height), (0, 0), width // 2, 0
    elif is_above:
        size = max(boxes.size[0], width), boxes.size[1] + _GAP + height
        image_origin = (size[0] - boxes.size[0]) // 2, 0
        x, y = size[0] // 2, boxes.size[1] + _GAP
    else:
        size = boxes.size[0] + _GAP + width + _GAP - _MARGIN, max(boxes.size[1], height)
        image_origin = 0, (size[1] - boxes.size[1]) // 2
        x, y = boxes.size[0] + _GAP + width // 2, (size[1] - height) // 2

    def draw_on(surface: Surface) -> None:
        surface = surface.translate_origin(_MARGIN, _MARGIN)
        if boxes:
            boxes.draw_on(surface.translate_origin(*image_origin))
        surface = surface.translate_origin(x - diagram.size[0] // 2, y)
        _draw_diagram(surface, diagram, legend)
        center = diagram.size[0] / 2, height - _NOTE_FONT_SIZE / 2
        surface.draw_text(center, note, _NOTE_FONT_SIZE, MUTED_COLOR)

    return Figure((size[0] + 2 * _MARGIN, size[1] + 2 * _MARGIN), draw_on)


def _format_note(legend: Legend) -> str:
    empty_note = "No relations" if legend.names else "No objects or relations"
    notes = [] if legend.phrases else [empty_note]
    if legend.notes:
        notes.append(f"Showing {' and '.join(legend.notes)}")
    return ". ".join(notes)


def _measure_edge_label(lines: list[str]) -> Size:
    width = max(measure_text(line, _EDGE_FONT_SIZE) for line in lines)
    return width + 12, len(lines) * _LINE_HEIGHT


def _draw_diagram(surface: Surface, diagram: Diagram, legend: Legend) -> None:
    for (subject, _), edge in diagram.edges.items():
        surface.draw_line(edge.sample_points(), 2, legend.colors[subject])
        surface.fill_polygon(edge.arrow, legend.colors[subject])
    for pair, edge in diagram.edges.items():
        surface.fill_rect(edge.label, 0, WHITE)
        for row, line in enumerate(legend.phrases[pair]):
            y = edge.label.top + (row + 0.5) * _LINE_HEIGHT
            surface.draw_text((edge.label.center[0], y - 1), line, _EDGE_FONT_SIZE, TEXT_COLOR)
    descriptions = legend.descriptions
    for node, rect in diagram.nodes.items():
        surface.fill_rect(rect, 9, legend.colors[node])
        surface.draw_text(rect.center, descriptions[node], _NODE_FONT_SIZE, WHITE, bold=True)


def _inset_coincident_boxes(boxes: Floats, stroke_width: int) -> Floats:
    """Shrink each box whose outline would cover the outline of an earlier box."""
    boxes = boxes.copy()
    for index, box in enumerate(boxes):
        while (np.abs(boxes[:index] - box) < stroke_width).all(axis=1).any():
            if min(box[2:] - box[:2]) < 6 * stroke_width:
                break
            box += np.array([1, 1, -1, -1])
    return boxes


def build_box_figure(
    image: DecodedImage,
    graph: SceneGraph,
    legend: Legend,
    labels: Sequence[str],
    max_size: Size,
    font_size: int = _LABEL_FONT_SIZE,
    note: str = "",
) -> Figure:
    """Lay out ``image`` scaled to fit ``max_size``, with the legend's boxes and ``labels``."""
    scale = min(max_size[0] / image.width, max_size[1] / image.height)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    width, height = (max(size[i], min(_MIN_FRAME_SIZE[i], max_size[i])) for i in (0, 1))
    offset = (width - size[0]) // 2, (height - size[1]) // 2
    background = Image.new("RGB", (width, height), _PADDING_COLOR)
    background.paste(image.pixels.resize(size, Image.Resampling.BICUBIC, reducing_gap=2), offset)

    # The graph's recorded size takes precedence, so that it can be drawn on a resized image.
    extent = np.tile([graph.width or image.width, graph.height or image.height], 2)
    boxes = legend.boxes.clip(0, extent) / extent * np.tile(size, 2) + np.tile(offset, 2)
    stroke_width = max(2, round(font_size / 6))
    boxes = _inset_coincident_boxes(boxes.round(), stroke_width)
    rects, colors = [Rect(*box) for box in boxes.tolist()], legend.colors

    def measure_label(text: str) -> Size:
        return measure_text(text, font_size) + font_size * 3 // 4, font_size * 7 // 5

    note_size = measure_label(note)
    reserved = [Rect.from_corner(0, height - note_size[1], note_size)] if note else []
    for texts in (labels, legend.names):  # names only, if ``labels`` do not all fit
        label_sizes = list(map(measure_label, texts))
        if all(positions := position_labels(boxes, label_sizes, (width, height), reserved)):
            break
    label_rects = {index: rect for index, rect in enumerate(positions) if rect}
    captions = [(rect, texts[index], colors[index]) for index, rect in label_rects.items()]
    captions += [(rect, note, TEXT_COLOR) for rect in reserved]

    def draw_on(surface: Surface) -> None:
        surface.draw_image(background)
        for index in np.argsort(-area(boxes), kind="stable").tolist():
            # A translucent white outline keeps the box visible on dark images.
            surface.stroke_rect(rects[index].expand_by(1), stroke_width + 2, WHITE + "70")
            surface.stroke_rect(rects[index], stroke_width, colors[index])
        for index, rect in label_rects.items():
            end = rects[index].clamp_point(rect.center)
            if dist(end, start := rect.clamp_point(end)) > 1:
                surface.draw_line([start, end], 2, colors[index])
        for rect, text, color in captions:
            surface.fill_rect(rect, 3, color)
            surface.draw_text(rect.center, text, font_size, WHITE, bold=True)

    return Figure((width, height), draw_on)
