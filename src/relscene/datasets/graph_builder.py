"""``GraphBuilder``: accumulates the graph of one image and validates every ID."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np

from relscene.datasets.geometry import find_empty_boxes
from relscene.datasets.label_normalization import clean_name
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import Box, NameTable, describe_unknown_id
from relscene.errors import DataError
from relscene.formats.graph_file import validate_optional_scores
from relscene.structures.graph import SceneGraph


class GraphBuilder:
    """Objects are added under the keys that the file uses, and relations refer to those keys.

    A label or predicate of None means that it was already reported as invalid. Its object or
    relation is dropped without another report, and so are that object's relations.
    """

    def __init__(self, context: ReaderContext, image: str | None) -> None:
        self.context, self.image = context, image
        self._objects: dict[Hashable, tuple[str, Box, float | None] | None] = {}
        self._attributes: dict[Hashable, dict[str, None]] = {}  # ordered sets
        self._relations: list[tuple[Hashable, str, Hashable, float | None]] = []

    def report_error(self, kind: str, item: str, cause: str) -> None:
        """Record a fatal defect of this image."""
        self.context.report_error(kind, self._format_location(item), cause, self.image)

    def report_warning(self, kind: str, item: str, cause: str) -> None:
        """Record a repaired defect of this image."""
        self.context.report_warning(kind, self._format_location(item), cause, self.image)

    def resolve_name(self, names: NameTable, name_id: Any, id_type: str, item: str) -> str | None:
        """Return the name of a class or predicate ID. Report an unknown ID and return None."""
        if (name := names.get(name_id)) is None:
            self.report_error("bad id", item, describe_unknown_id(id_type, name_id, names))
        return name

    def add_object(
        self, key: Hashable, label: str | None, box: Box, score: float | None = None
    ) -> None:
        """Add an object that has an ID."""
        if key in self._objects:
            self.report_error("bad id", f"object {key}", "two objects have this id")
            return
        if label is not None and not label.strip():
            cause = "has no name; dropped with its relations"
            self.report_warning("no name", f"object {key}", cause)
            label = None
        self._objects[key] = None if label is None else (label, box, score)

    def intern_object(self, label: str | None, box: Box) -> Hashable:
        """Return the key of an object without an ID. Equal label and box give the same object."""
        key = (label, box)
        if key not in self._objects:
            self.add_object(key, label, box)
        return key

    def add_attributes(self, key: Hashable, names: Iterable[str]) -> None:
        """Append attributes to an object, skipping blank and duplicate names."""
        for name in filter(None, map(clean_name, names)):
            self._attributes.setdefault(key, {})[name] = None

    def add_relation(
        self,
        item: str,
        subject_key: Hashable,
        predicate: str | None,
        object_key: Hashable,
        score: float | None = None,
    ) -> None:
        """Add a relation between two objects that were already added."""
        objects = self._objects
        if subject_key not in objects or object_key not in objects:
            role, key = (
                ("object", object_key) if subject_key in objects else ("subject", subject_key)
            )
            cause = f"its {role} {key} is not among the image's {len(objects)} objects"
            self.report_error("bad id", item, cause)
            return
        if predicate is None or not (objects[subject_key] and objects[object_key]):
            return
        if predicate.strip():
            self._relations.append((subject_key, predicate, object_key, score))
        else:
            self.report_warning("no name", item, "has no predicate; dropped")

    def add_indexed_graph(
        self,
        class_ids: Sequence[Any],
        boxes: Sequence[Box],
        triplets: Iterable[tuple[int, int, Any]],
        name_tables: tuple[NameTable, NameTable],
    ) -> None:
        """Add parallel lists of class IDs and boxes, and the relations that index them."""
        if not self.check_equal_lengths(labels=class_ids, boxes=boxes):
            return
        classes, predicates = name_tables
        for index, (class_id, box) in enumerate(zip(class_ids, boxes, strict=True)):
            label = self.resolve_name(classes, class_id, "class", f"object {index}")
            self.add_object(index, label, box)
        self.add_indexed_relations(triplets, predicates)

    def add_indexed_relations(
        self, triplets: Iterable[tuple[int, int, Any]], predicates: NameTable
    ) -> None:
        """Add rows of subject index, object index and predicate ID."""
        for index, (subject_index, object_index, predicate_id) in enumerate(triplets):
            item = f"relation {index}"
            predicate = self.resolve_name(predicates, predicate_id, "predicate", item)
            self.add_relation(item, subject_index, predicate, object_index)

    def check_equal_lengths(self, **lists: Sequence[Any]) -> bool:
        """Return whether parallel lists have the same length, and report an error if not."""
        if len({len(values) for values in lists.values()}) == 1:
            return True
        counts = ", ".join(f"{len(values)} {name}" for name, values in lists.items())
        self.report_error("malformed", "", f"its lists differ in length: {counts}")
        return False

    def build_graph(self, size: tuple[Any, Any] | None = None) -> SceneGraph:
        """Return the graph without its empty boxes. A width or height of 0 means unknown."""
        objects = {key: value for key, value in self._objects.items() if value}
        indices = {key: index for index, key in enumerate(objects)}
        labels, coordinates, scores = list(zip(*objects.values(), strict=True)) or ((), (), ())
        boxes = np.fromiter(chain.from_iterable(coordinates), float).reshape(-1, 4)
        is_empty = find_empty_boxes(boxes)
        for key, (label, box, _) in compress(objects.items(), is_empty.tolist()):
            item = label if isinstance(key, tuple) else f"object {key} ({label})"
            cause = f"box {list(box)} has no area; dropped with its relations"
            self.report_warning("empty box", item, cause)
        boxes[is_empty] = 0
        width, height = size or (None, None)
        relations = self._relations
        attributes = self._attributes and [tuple(self._attributes.get(key, ())) for key in objects]
        try:
            graph = SceneGraph(
                labels,
                boxes,
                np.array([(indices[row[0]], indices[row[2]]) for row in relations], dtype=int),
                [row[1] for row in relations],
                object_scores=validate_optional_scores(list(scores), "object"),
                relation_scores=validate_optional_scores([row[3] for row in relations], "relation"),
                attributes=attributes or None,
                image=self.image,
                width=width or None,
                height=height or None,
            )
        except DataError as error:
            self.report_error("malformed", "", str(error))
            return SceneGraph(image=self.image)
        return graph.keep_objects(~is_empty) if is_empty.any() else graph

    def _format_location(self, item: str) -> str:
        return ", ".join(filter(None, (self.image, item)))
