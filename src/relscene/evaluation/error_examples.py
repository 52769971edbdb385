"""The error examples of the HTML report: ground truth beside prediction, drawn on the image."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from relscene.drawing.rendering import draw_boxes
from relscene.drawing.svg import encode_data_url
from relscene.errors import ImageError
from relscene.evaluation.report import ErrorExample
from relscene.formats.image import DecodedImage, load_image
from relscene.markup import Html, build_element
from relscene.structures.graph import SceneGraph

_IMAGE_SIZE = 640
_MAX_LINES = 10  # relations listed under each image


def render_error_example(example: ErrorExample, image_path: Path | None) -> Html:
    """Render the false negatives with their causes, beside the top predictions."""
    truth, prediction = example.truth, example.prediction
    image = _load_background(truth, image_path)
    background = image or _create_placeholder(truth, prediction)
    sentences = truth.format_relations()
    counts = Counter((sentences[row], cause) for row, cause in example.causes.items())
    groups = list(counts.items())[:_MAX_LINES]
    causes = [(text + f" ({n} times)" * (n > 1), cause) for (text, cause), n in groups]
    omitted_count = example.false_negative_count - sum(n for _, n in groups)
    top = prediction.keep_relations(range(min(_MAX_LINES, len(prediction.predicates))))
    if top.predicates:
        top = top.keep_objects(np.unique(top.pairs))
    scores = [
        (text, "" if relation.score is None else f"{relation.score:.3g}")
        for text, relation in zip(top.format_relations(), top.relations, strict=True)
    ]
    remaining_count = len(prediction.predicates) - len(scores)
    subtitle = f"{example.false_negative_count:,} of {len(truth.predicates):,} missed"
    note = build_element("span", subtitle, "" if image else "; no image file", class_="muted")
    return build_element(
        "article",
        build_element("h3", str(truth.image), note),
        _render_figure("Truth and false negatives", truth, background, causes, omitted_count),
        _render_figure("Top predictions", top, background, scores, remaining_count),
    )


def _load_background(truth: SceneGraph, path: Path | None) -> DecodedImage | None:
    """Return the image with the size that the true boxes refer to, or None if it is unreadable."""
    if path is not None:
        with suppress(ImageError):
            image = load_image(path, detail=_IMAGE_SIZE)
            size = truth.width or image.width, truth.height or image.height
            return DecodedImage(image.pixels, *size)
    return None


def _create_placeholder(truth: SceneGraph, prediction: SceneGraph) -> DecodedImage:
    extent = np.ceil(truth.boxes[:, 2:].max(axis=0)).clip(1, 2**30)
    width = truth.width or prediction.width or int(extent[0])
    height = truth.height or prediction.height or int(extent[1])
    size = [max(1, round(side * _IMAGE_SIZE / max(width, height))) for side in (width, height)]
    return DecodedImage(Image.new("RGB", (size[0], size[1]), "#e5e9ef"), width, height)


def _render_figure(
    title: str,
    graph: SceneGraph,
    background: DecodedImage,
    lines: Iterable[tuple[str, str]],
    omitted_count: int,
) -> Html:
    # Both graphs are drawn in the coordinates used for scoring, so that wrong boxes are visible.
    graph = graph.replace(width=background.width, height=background.height)
    source = encode_data_url(draw_boxes(background.pixels, graph, size=_IMAGE_SIZE))
    items = [
        build_element("li", text, build_element("span", note, class_="muted"))
        for text, note in lines
    ]
    if omitted_count or not items:
        text = f"and {omitted_count:,} more" if items else "no relations"
        items.append(build_element("li", text, class_="muted"))
    image = build_element("img", src=source, alt=title)
    return build_element(
        "figure", build_element("figcaption", title), image, build_element("ul", items)
    )
