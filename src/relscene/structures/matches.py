"""``Match``: one result of a referring query."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relscene.markup import escape_control_characters
from relscene.structures.boxes import Floats
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import get_predicate_phrase

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Match:
    """One result of a query. Boxes are in pixels of the upright image.

    A single object is the subject, and has no ``object``; it has a ``predicate`` only if that is an
    action such as "surfing". The attributes are those of the query that were verified.

    SSAS adds attention on a G x G grid, in [0, 1]: the two final maps, each divided by its maximum;
    ``steps`` (iterations + 1, 2, G, G), both maps after each iteration; and ``shifts`` (2, G, G),
    a centered map after the shift of the predicate and of its inverse.
    """

    subject: str
    predicate: str | None
    object: str | None
    subject_box: Box
    object_box: Box | None
    score: float
    subject_map: Floats | None = field(default=None, repr=False, compare=False)
    object_map: Floats | None = field(default=None, repr=False, compare=False)
    steps: Floats | None = field(default=None, repr=False, compare=False)
    shifts: Floats | None = field(default=None, repr=False, compare=False)
    subject_attributes: tuple[str, ...] = ()
    object_attributes: tuple[str, ...] = ()

    def to_record(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values, without ``steps`` and ``shifts``."""
        record = {k: v for k, v in vars(self).items() if k not in ("steps", "shifts")}
        for name in ("subject_map", "object_map"):
            if (attention := record.pop(name)) is not None:
                record[name] = attention.astype(float).round(3).tolist()
        return record

    def __str__(self) -> str:
        words = [*self.subject_attributes, self.subject, str(list(map(round, self.subject_box)))]
        if self.predicate:
            words.append(get_predicate_phrase(self.predicate))
        if self.object and self.object_box:
            words += [*self.object_attributes, self.object, str(list(map(round, self.object_box)))]
        return f"{escape_control_characters(' '.join(words))}  {self.score:.2f}"


def scale_box(box: Floats, graph: SceneGraph) -> Box:
    """Return a normalized box in pixels of the graph's image."""
    left, top, right, bottom = (box * np.array([graph.width, graph.height] * 2)).round(1).tolist()
    return left, top, right, bottom
