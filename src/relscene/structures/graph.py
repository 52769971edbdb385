"""``SceneGraph``: the one validated type for truth and prediction."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from itertools import repeat
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from relscene.errors import DataError
from relscene.markup import escape_control_characters
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints
from relscene.structures.vocabulary import get_predicate_phrase


class _ObjectFields(NamedTuple):
    label: str
    box: tuple[float, float, float, float]
    score: float | None


class SceneObject(_ObjectFields):
    """One node. ``box`` is ``(x1, y1, x2, y2)`` in pixels of the upright image.

    It unpacks as ``label, box, score``; ``attributes`` is available by name only.
    """

    attributes: tuple[str, ...] = ()

    def __new__(cls, *values: Any, attributes: tuple[str, ...] = (), **keywords: Any) -> Self:
        record = super().__new__(cls, *values, **keywords)
        record.attributes = attributes
        return record


class Relation(NamedTuple):
    """One edge. ``subject`` and ``object`` index the graph's objects."""

    subject: int
    predicate: str
    object: int
    score: float | None


def _validate_numbers(values: ArrayLike, shape: tuple[int, ...], item: str, field: str) -> Floats:
    """Return a read-only array of finite numbers, with one row per item."""
    expected = f"{shape[1]} numbers" if len(shape) > 1 else "a number"
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"each {item}'s {field} must be {expected}: {error}") from error
    if array.size == 0 == shape[0]:
        array = array.reshape(shape)
    if array.shape != shape:
        raise DataError(
            f"each {item}'s {field} must be {expected}: expected shape {shape}, got {array.shape}"
        )
    # On arrays as small as one graph's, count_nonzero is three times as fast as all() or any().
    if np.count_nonzero(np.isfinite(array)) < array.size:
        row = np.argwhere(~np.isfinite(array))[0, 0]
        raise DataError(f"{item} {row}: its {field} must be {expected}, not {array[row].tolist()}")
    array.setflags(write=False)
    return array


def _validate_pairs(pairs: ArrayLike, relation_count: int, object_count: int) -> Ints:
    """Return a read-only array of each relation's subject index and object index."""
    if (
        isinstance(pairs, np.ndarray)
        and pairs.dtype.kind == "i"
        and pairs.shape == (relation_count, 2)
    ):
        indices = pairs.astype(np.int64)
        # As unsigned, a negative index is too large, so one comparison checks both bounds.
        if not np.count_nonzero(indices.view(np.uint64) >= object_count):
            indices.setflags(write=False)
            return indices
    values = _validate_numbers(pairs, (relation_count, 2), "relation", "pair")
    if np.count_nonzero(
        is_invalid := (values < 0) | (values >= object_count) | (values != np.floor(values))
    ):
        row, role = np.argwhere(is_invalid)[0]
        raise DataError(
            f"relation {row}: its {('subject', 'object')[role]} is {values[row, role]:g}, "
            f"but there are {object_count} objects, numbered from 0"
        )
    indices = values.astype(np.int64)
    indices.setflags(write=False)
    return indices


def _has_only_names(values: Iterable[Any]) -> bool:
    try:
        return all(map(str.strip, values))
    except TypeError:
        return False


def _validate_names(values: Iterable[str], item: str, field: str) -> tuple[str, ...]:
    if isinstance(values, str):
        raise DataError(f"expected one {field} for each {item}, got the single string {values!r}")
    names = tuple(values)
    if _has_only_names(names):
        return names
    row = next(i for i, name in enumerate(names) if not (isinstance(name, str) and name.strip()))
    raise DataError(f"{item} {row}: its {field} must be a name, not {names[row]!r}")


def _validate_attributes(
    values: Iterable[Iterable[str]] | None, object_count: int
) -> tuple[tuple[str, ...], ...]:
    """Return one tuple of attribute names per object."""
    if values is None:
        return ((),) * object_count
    rows = tuple(values)
    if len(rows) != object_count:
        raise DataError(f"expected {object_count} attribute lists, one per object, got {len(rows)}")
    for index, row in enumerate(rows):
        if not isinstance(row, (list, tuple)) or (row and not _has_only_names(row)):
            raise DataError(f"object {index}: its attributes must be a list of names, not {row!r}")
    return tuple(map(tuple, rows))


def _validate_dimension(value: Any, name: str) -> int | None:
    if value is None or (type(value) is int and 1 <= value < 2**31):
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or value < 1 or not value < 2**31:
        raise DataError(f"{name} must be a positive number of pixels, not {value!r}")
    return round(float(value))


@dataclass(frozen=True, init=False, eq=False, repr=False, slots=True)
class SceneGraph:
    """N objects with boxes, connected by R relations. Immutable.

    Ground truth has no scores and may lack the size. A prediction lists its relations in order of
    importance, and a ranked list by score.
    """

    labels: tuple[str, ...]  # (N,)
    boxes: Floats  # (N, 4): x1, y1, x2, y2 in pixels of the upright image
    pairs: Ints  # (R, 2): subject index and object index
    predicates: tuple[str, ...]  # (R,)
    object_scores: Floats | None  # (N,)
    relation_scores: Floats | None  # (R,): the score of the whole triplet
    attributes: tuple[tuple[str, ...], ...]  # (N,): each best first
    image: str | None
    width: int | None
    height: int | None
    omitted_relation_count: int  # relations that reached the threshold but not the top

    def __init__(
        self,
        labels: Iterable[str] = (),
        boxes: ArrayLike = (),
        pairs: ArrayLike = (),
        predicates: Iterable[str] = (),
        *,
        object_scores: ArrayLike | None = None,
        relation_scores: ArrayLike | None = None,
        attributes: Iterable[Iterable[str]] | None = None,
        image: str | None = None,
        width: int | None = None,
        height: int | None = None,
        omitted_relation_count: int = 0,
    ) -> None:
        labels = _validate_names(labels, "object", "label")
        predicates = _validate_names(predicates, "relation", "predicate")
        count = len(labels)
        corners = _validate_numbers(boxes, (count, 4), "object", "box")
        if np.count_nonzero(is_inverted := corners[:, 2:] < corners[:, :2]):
            row = np.argwhere(is_inverted)[0, 0]
            raise DataError(
                f"object {row}: box {corners[row].tolist()} ends before it starts; "
                "boxes are [x1, y1, x2, y2]"
            )
        indices = _validate_pairs(pairs, len(predicates), count)
        if object_scores is not None:
            object_scores = _validate_numbers(object_scores, (count,), "object", "score")
        if relation_scores is not None:
            relation_scores = _validate_numbers(
                relation_scores, (len(predicates),), "relation", "score"
            )
        if image is not None and not isinstance(image, str):
            raise DataError(f"image must be a file name, not {image!r}")
        if type(omitted_relation_count) is not int or omitted_relation_count < 0:
            raise DataError(
                f"omitted_relation_count must be a count, not {omitted_relation_count!r}"
            )
        set_field = object.__setattr__
        set_field(self, "omitted_relation_count", omitted_relation_count)
        set_field(self, "labels", labels)
        set_field(self, "boxes", corners)
        set_field(self, "pairs", indices)
        set_field(self, "predicates", predicates)
        set_field(self, "object_scores", object_scores)
        set_field(self, "relation_scores", relation_scores)
        set_field(self, "attributes", _validate_attributes(attributes, count))
        set_field(self, "image", image)
        set_field(self, "width", _validate_dimension(width, "width"))
        set_field(self, "height", _validate_dimension(height, "height"))

    @property
    def objects(self) -> list[SceneObject]:
        """The nodes, one record each."""
        columns = (
            self.labels,
            self.boxes.tolist(),
            _list_scores(self.object_scores),
            self.attributes,
        )
        return [
            SceneObject(label, tuple(box), score, attributes=attributes)
            for label, box, score, attributes in zip(*columns, strict=False)
        ]

    @property
    def relations(self) -> list[Relation]:
        """The edges, one record each."""
        rows = zip(
            self.pairs.tolist(), self.predicates, _list_scores(self.relation_scores), strict=False
        )
        return [Relation(pair[0], predicate, pair[1], score) for pair, predicate, score in rows]

    @property
    def node_names(self) -> list[str]:
        """A unique name for each object, numbered per label: person.1, person.2."""
        counts: Counter[str] = Counter()
        names = []
        for label in self.labels:
            counts[label] += 1
            names.append(f"{label}.{counts[label]}")
        return names

    def replace(self, **changes: Any) -> SceneGraph:
        """Return a validated copy with ``changes`` applied."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        if not any(self.attributes):  # so that ``changes`` may alter the object count
            values["attributes"] = None
        return SceneGraph(**values | changes)

    def keep_relations(self, selection: ArrayLike) -> SceneGraph:
        """Keep the relations selected by a mask, or by indices in their new order."""
        rows = _resolve_indices(selection, len(self.predicates))
        return self.replace(
            pairs=self.pairs[rows],
            predicates=[self.predicates[row] for row in rows.tolist()],
            relation_scores=None if self.relation_scores is None else self.relation_scores[rows],
        )

    def keep_objects(self, selection: ArrayLike) -> SceneGraph:
        """Keep the objects selected by a mask, or by indices in their new order.

        Relations of removed objects are dropped, and the remaining pairs are reindexed.
        """
        rows = _resolve_indices(selection, len(self.labels))
        new_indices = np.full(len(self.labels), -1)
        new_indices[rows] = np.arange(len(rows))
        graph = self.keep_relations((new_indices[self.pairs] >= 0).all(axis=1))
        return graph.replace(
            labels=[self.labels[row] for row in rows.tolist()],
            boxes=self.boxes[rows],
            object_scores=None if self.object_scores is None else self.object_scores[rows],
            attributes=[self.attributes[row] for row in rows.tolist()],
            pairs=new_indices[graph.pairs],
        )

    def merge_duplicates(self, iou: float = 0.7) -> SceneGraph:
        """Merge boxes of one label with an IoU of at least ``iou`` into the highest-scoring one.

        It receives their attributes and relations, which may become duplicates or self-loops.
        """
        count = len(self.labels)
        scores = np.zeros(count) if self.object_scores is None else self.object_scores
        is_duplicate = box_ops.build_duplicate_matrix(self.boxes, np.array(self.labels), iou)
        return self.merge_objects(box_ops.assign_nms_clusters(is_duplicate, scores))

    def merge_objects(self, clusters: Ints) -> SceneGraph:
        """Merge each object ``i`` into object ``clusters[i]``, which must map to itself."""
        if (keep := clusters == np.arange(len(clusters))).all():
            return self
        attributes = merge_attributes(self.attributes, clusters, self.object_scores)
        return self.replace(pairs=clusters[self.pairs], attributes=attributes).keep_objects(keep)

    def rescale(self, width: int, height: int) -> SceneGraph:
        """Scale the boxes to an image of another size. A graph without a size is unchanged."""
        if not (self.width and self.height) or (self.width, self.height) == (width, height):
            return self
        boxes = self.boxes * ([width, height] * 2) / ([self.width, self.height] * 2)
        return self.replace(boxes=boxes, width=width, height=height)

    def format_relations(self, names: Sequence[str] | None = None) -> list[str]:
        """Format each relation as a sentence. ``names`` defaults to ``node_names``."""
        names = names or self.node_names
        return [
            f"{names[subject]} {get_predicate_phrase(predicate)} {names[target]}"
            for subject, predicate, target, _ in self.relations
        ]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SceneGraph):
            return NotImplemented
        names = "image", "width", "height", "objects", "attributes", "relations"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def __repr__(self) -> str:
        counts = f"{len(self.labels)} objects, {len(self.predicates)} relations"
        return f"<SceneGraph of {self.image or 'an image'}: {counts}>"

    def _repr_html_(self) -> str:
        """Render the viewer in a notebook. It is imported lazily, as it imports this module."""
        return str(import_module("relscene.viewer.page").build_graph_view(self)._repr_html_())

    def __str__(self) -> str:
        return self.format_text(self.node_names)

    def format_text(self, node_names: Sequence[str]) -> str:
        """Return a line per relation, then a line per isolated object."""
        objects = zip(self.attributes, node_names, strict=True)
        names = [" ".join([*attributes, name]) for attributes, name in objects]
        lines = list(
            zip(self.format_relations(names), _list_scores(self.relation_scores), strict=False)
        )
        if count := self.omitted_relation_count:
            note = f"({count} more relation{'s' * (count > 1)}; increase top to list them)"
            lines.append((note, None))
        related = set(self.pairs.ravel().tolist())
        lines += [(names[i], o.score) for i, o in enumerate(self.objects) if i not in related]
        return "\n".join(
            escape_control_characters(text) + ("" if score is None else f"  {score:.2f}")
            for text, score in lines
        )


def escape_names(graph: SceneGraph) -> SceneGraph:
    """Escape the control characters of every label, predicate and attribute."""
    return graph.replace(
        labels=map(escape_control_characters, graph.labels),
        predicates=map(escape_control_characters, graph.predicates),
        attributes=[list(map(escape_control_characters, names)) for names in graph.attributes],
    )


def merge_attributes(
    attributes: Sequence[tuple[str, ...]], clusters: Ints, scores: Floats | None
) -> Sequence[tuple[str, ...]]:
    """Append to each kept object the new attributes of its cluster, by descending score."""
    if not any(attributes):
        return attributes
    merged = list(attributes)
    order = range(len(merged)) if scores is None else np.argsort(-scores, kind="stable").tolist()
    for index in order:
        target = clusters[index]
        merged[target] = tuple(dict.fromkeys(merged[target] + attributes[index]))
    return merged


def _list_scores(scores: Floats | None) -> Iterable[float | None]:
    return repeat(None) if scores is None else scores.tolist()


def _resolve_indices(selection: ArrayLike, count: int) -> Ints:
    array = np.asarray(selection)
    return np.arange(count)[array] if array.size else np.arange(0)
