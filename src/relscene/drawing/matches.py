"""Visualizations of the matches of a referring query, and of SSAS's attention."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageColor

from relscene.drawing.contact_sheet import draw_contact_sheet
from relscene.drawing.legend import describe_object
from relscene.drawing.rendering import draw_boxes
from relscene.errors import UsageError
from relscene.formats.image import ImageSource, load_image
from relscene.markup import escape_control_characters
from relscene.structures.boxes import Floats
from relscene.structures.graph import SceneGraph
from relscene.structures.matches import Match
from relscene.structures.vocabulary import get_predicate_phrase

MAX_MATCHES = 20
_TILE_SIZE, _STEP_TILE_SIZE = 560, 280
_ROLE_COLORS = "#ffb000", "#00d0ff"


def draw_matches(photo: ImageSource, matches: Sequence[Match]) -> Image.Image:
    """Draw a tile for each of the first 20 matches, with its one or two boxes."""
    if not matches:
        raise UsageError("there are no matches to draw")
    image, tiles = load_image(photo, detail=_TILE_SIZE), []
    for match in matches[:MAX_MATCHES]:
        count = 1 if match.object is None else 2
        names, boxes, attributes = zip(
            *[
                (match.subject, match.subject_box, match.subject_attributes),
                (match.object, match.object_box, match.object_attributes),
            ][:count],
            strict=True,
        )
        graph = SceneGraph(names, boxes, width=image.width, height=image.height)
        words = list(map(describe_object, graph.node_names, attributes, strict=True))
        if match.predicate:
            words.insert(1, get_predicate_phrase(match.predicate))
        caption = " ".join(words)
        tile = draw_boxes(image.pixels, graph, size=_TILE_SIZE)
        tiles.append((tile, f"{escape_control_characters(caption)}  {match.score:.2f}"))
    note = f"Showing {len(tiles)} of {len(matches)} matches" * (len(tiles) < len(matches))
    return draw_contact_sheet(tiles, title=note, columns=min(len(tiles), 3), size=_TILE_SIZE)


def draw_attention(photo: ImageSource, match: Match) -> Image.Image:
    """Draw SSAS's attention, in one row for the subject and one for the object.

    A row shows each iteration, the result, and the predicate's shift of a centered attention map.
    """
    if match.steps is None or match.shifts is None or not match.predicate or not match.object:
        raise UsageError("only an ssas model's matches of a triplet have attention to draw")
    steps, shifts = match.steps, match.shifts
    pixels = load_image(photo, detail=_STEP_TILE_SIZE).pixels
    pixels.thumbnail((2 * _STEP_TILE_SIZE,) * 2)
    names, results = (match.subject, match.object), np.array([match.subject_map, match.object_map])

    def generate_tiles(role: int) -> Iterator[tuple[Image.Image, str]]:
        name = escape_control_characters(names[role])
        for index, step in enumerate(steps[:, role]):
            yield _overlay_heatmap(pixels, step, role), f"{name}, step {index}"
        yield _overlay_heatmap(pixels, results[role], role), f"{name}, result"
        shift = shifts[1 - role]
        grid = _overlay_heatmap(_draw_crosshair(pixels.size), shift / max(shift.max(), 1e-9), role)
        yield grid, ("inverse shift", "shift")[role] + " from the center"

    title = escape_control_characters(
        f"{names[0]} {get_predicate_phrase(match.predicate)} {names[1]}"
    )
    tiles = [*generate_tiles(0), *generate_tiles(1)]
    return draw_contact_sheet(tiles, title=title, columns=len(steps) + 2, size=_STEP_TILE_SIZE)


def _overlay_heatmap(image: Image.Image, attention: Floats, role: int) -> Image.Image:
    """Darken ``image`` where ``attention`` is low, and tint it where it is high."""
    weights = Image.fromarray(attention.astype(np.float32))
    heatmap = np.asarray(weights.resize(image.size, Image.Resampling.NEAREST))[..., None]
    rgb, tint = np.asarray(image), np.array(ImageColor.getrgb(_ROLE_COLORS[role]))
    return Image.fromarray(((0.3 + 0.3 * heatmap) * rgb + 0.4 * heatmap * tint).astype(np.uint8))


def _draw_crosshair(size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, "#505050")
    image.paste("white", (size[0] // 2 - 1, 0, size[0] // 2 + 1, size[1]))
    image.paste("white", (0, size[1] // 2 - 1, size[0], size[1] // 2 + 1))
    return image
