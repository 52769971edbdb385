"""Serialization of graphs in the index: labels, facts and boxes as packed arrays.

A fact is a relation or a property of one object. A property has that object at both ends, and a
negative predicate id: ``PRESENCE`` for the object's own score, and lower ids for attributes.
"""

from collections.abc import Iterable, Mapping, Sequence
from sqlite3 import Connection, Row
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relscene.errors import DataError
from relscene.search.database import IN_ID_LIST, decode_text, encode_id_list, encode_text
from relscene.structures.boxes import Floats, Ints
from relscene.structures.graph import SceneGraph

MAX_OBJECTS = 65_535  # per graph
OBJECT, PREDICATE, ATTRIBUTE = KINDS = "object", "predicate", "attribute"
PRESENCE = -1
# An attribute below this score is evidence for ranking, and is not listed in a hit.
MIN_LISTED_ATTRIBUTE_SCORE = 0.6

type Records = NDArray[Any]
_LABEL_DTYPE, _BOX_DTYPE = np.dtype("<u4"), np.dtype("<f4")
_FACT_DTYPE = np.dtype(
    [("predicate", "<i4"), ("subject", "<u2"), ("object", "<u2"), ("score", "<f4")]
)


class Entry(NamedTuple):
    """What the index stores for one image."""

    graph: SceneGraph
    attribute_scores: Sequence[Mapping[str, float]]  # for each object, best first
    embeddings: bytes | None = None

    @classmethod
    def from_graph(cls, graph: SceneGraph) -> Entry:
        """Return an entry without embeddings, whose attributes are certain."""
        return cls(graph, [dict.fromkeys(names, 1.0) for names in graph.attributes])


def read_names(connection: Connection, kind: str) -> list[str]:
    """Return the names of one of ``KINDS``, indexed by their ids."""
    rows = connection.execute("SELECT name FROM names WHERE kind = ? ORDER BY id", [kind])
    return [decode_text(name) for (name,) in rows]


def register_names(connection: Connection, kind: str, names: Iterable[str]) -> dict[str, int]:
    """Assign ids to new ``names``, and return the ids of all names of this ``kind``."""
    ids = {name: index for index, name in enumerate(read_names(connection, kind))}
    for name in sorted(set(names) - ids.keys()):
        ids[name] = len(ids)
        connection.execute(
            "INSERT INTO names VALUES (?, ?, ?)", [kind, ids[name], encode_text(name)]
        )
    return ids


def check_storable(graph: SceneGraph) -> None:
    """Raise ``DataError`` if the index cannot represent ``graph``."""
    if len(graph.labels) > MAX_OBJECTS:
        raise DataError(f"{len(graph.labels):,} objects exceed the limit of {MAX_OBJECTS:,}")
    scores = graph.relation_scores
    if scores is not None and np.count_nonzero(is_invalid := (scores < 0) | (scores > 1)):
        index = is_invalid.argmax()
        raise DataError(f"relation {index}: search needs scores from 0 to 1, not {scores[index]:g}")


def encode_attributes(
    attribute_scores: Sequence[Mapping[str, float]], attribute_ids: Mapping[str, int]
) -> bytes:
    """Return the facts of each object's attributes."""
    facts = [
        (PRESENCE - 1 - attribute_ids[name], index, index, score)
        for index, scores in enumerate(attribute_scores)
        for name, score in scores.items()
    ]
    return np.array(facts, _FACT_DTYPE).tobytes()


def encode_entry(
    entry: Entry, name_ids: Mapping[str, Mapping[str, int]], *, with_properties: bool
) -> dict[str, Any]:
    """Return the column values of ``entry``. An object or relation without a score gets 1."""
    graph, properties = entry.graph, b""
    relations = np.empty(len(graph.predicates), _FACT_DTYPE)
    relations["predicate"] = [name_ids[PREDICATE][name] for name in graph.predicates]
    relations["subject"], relations["object"] = graph.pairs.T
    relations["score"] = 1 if graph.relation_scores is None else np.abs(graph.relation_scores)
    if with_properties:
        scores = 1 if graph.object_scores is None else np.abs(graph.object_scores.clip(0, 1))
        properties = _build_presence_facts(np.arange(len(graph.labels)), scores).tobytes()
        properties += encode_attributes(entry.attribute_scores, name_ids[ATTRIBUTE])
    return {
        "labels": np.array([name_ids[OBJECT][x] for x in graph.labels], _LABEL_DTYPE).tobytes(),
        "relations": relations.tobytes() + properties,
        "embeddings": entry.embeddings,
        "boxes": graph.boxes.astype(_BOX_DTYPE).tobytes(),
        "image": None if graph.image is None else encode_text(graph.image),
        "width": graph.width,
        "height": graph.height,
    }


def _build_presence_facts(object_indices: Ints, scores: Floats | float) -> Records:
    facts = np.empty(len(object_indices), _FACT_DTYPE)
    facts["predicate"], facts["score"] = PRESENCE, scores
    facts["subject"] = facts["object"] = object_indices
    return facts


def read_columns(connection: Connection, graph_id: int) -> dict[str, Any]:
    """Return the column values of a stored entry."""
    cursor = connection.execute(
        "SELECT * FROM graphs JOIN photos USING (id) WHERE id = ?", [graph_id]
    )
    return dict(Row(cursor, cursor.fetchone()))


def decode_subgraph(
    columns: Mapping[str, Any],
    names: Mapping[str, Sequence[str]],
    object_indices: list[int],
    relations: Records,
    image: str | None,
) -> SceneGraph:
    """Return some objects of a stored entry with ``relations``, which are among those objects."""
    attributes: dict[int, list[str]] = {index: [] for index in object_indices}
    facts = np.frombuffer(columns["relations"], _FACT_DTYPE)
    is_listed = (facts["predicate"] < PRESENCE) & (facts["score"] >= MIN_LISTED_ATTRIBUTE_SCORE)
    for predicate, index, _, _ in facts[is_listed].tolist():
        attributes.get(index, []).append(names[ATTRIBUTE][PRESENCE - 1 - predicate])
    labels = np.frombuffer(columns["labels"], _LABEL_DTYPE)[object_indices]
    boxes = np.frombuffer(columns["boxes"], _BOX_DTYPE).reshape(-1, 4)[object_indices]
    pairs = [list(map(object_indices.index, fact[1:3])) for fact in relations.tolist()]
    return SceneGraph(
        [names[OBJECT][label] for label in labels.tolist()],
        boxes.astype(float).round(2),
        np.array(pairs, np.int64).reshape(-1, 2),
        [names[PREDICATE][index] for index in relations["predicate"].tolist()],
        relation_scores=relations["score"].astype(float).round(7),
        attributes=attributes.values(),
        image=image,
        width=columns["width"],
        height=columns["height"],
    )


def read_normalized_boxes(connection: Connection, graph_ids: Ints) -> list[Floats]:
    """Return the boxes of the ascending ``graph_ids``. A missing size is the boxes' extent."""
    query = f"SELECT boxes, width, height FROM photos WHERE id {IN_ID_LIST} ORDER BY id"
    normalized = []
    for blob, *size in connection.execute(query, [encode_id_list(graph_ids.tolist())]):
        boxes = np.frombuffer(blob, _BOX_DTYPE).reshape(-1, 4)
        size = size if all(size) else boxes[:, 2:].max(axis=0, initial=1e-6).tolist()
        normalized.append(boxes / (size * 2))
    return normalized


class FactTable(NamedTuple):
    """The F facts and N objects of G graphs, in ascending id order."""

    records: Records  # (F,): predicate, subject, object and score
    graph_ids: Ints  # (F,)
    subject_labels: Ints  # (F,): name ids
    object_labels: Ints  # (F,)
    object_offsets: Ints  # (F,): added to an object index, it gives the object's row among the N
    ids: Ints  # (G,)
    object_graphs: Ints  # (N,): indices into ids
    embeddings: list[bytes]  # (G,), or empty

    def get_object_indices(self, rows: Ints) -> Ints:
        """Return the indices that the objects in ``rows`` have in their graphs."""
        return rows - np.searchsorted(self.object_graphs, self.object_graphs[rows])


def read_facts(
    connection: Connection, graph_ids: Iterable[int], *, with_embeddings: bool = False
) -> FactTable:
    """Return those of the graphs that have embeddings if ``with_embeddings``, else the others."""
    query = f"SELECT * FROM graphs WHERE id {IN_ID_LIST} ORDER BY id"
    cursor = connection.execute(query, [encode_id_list(graph_ids)])
    rows = [row for row in cursor if any(row[3:]) == with_embeddings]  # version 1 has 3 columns
    id_list, label_blobs, fact_blobs = ([row[column] for row in rows] for column in range(3))
    object_counts, fact_counts = (
        np.fromiter(map(len, blobs), np.int64) // dtype.itemsize
        for blobs, dtype in ((label_blobs, _LABEL_DTYPE), (fact_blobs, _FACT_DTYPE))
    )
    ids, starts = np.array(id_list, np.int64), object_counts.cumsum() - object_counts
    labels = np.frombuffer(b"".join(label_blobs), _LABEL_DTYPE).astype(np.int64)
    records = np.frombuffer(b"".join(fact_blobs), _FACT_DTYPE)
    object_graphs = np.repeat(np.arange(len(ids)), object_counts)
    fact_graphs: Ints = np.repeat(np.arange(len(ids)), fact_counts)
    if np.count_nonzero(records["predicate"] == PRESENCE) < len(labels):
        records, fact_graphs = _add_presence_facts(records, fact_graphs, object_graphs, starts)
    offsets = starts.take(fact_graphs)
    return FactTable(
        records,
        ids.take(fact_graphs),
        labels.take(offsets + records["subject"]),
        labels.take(offsets + records["object"]),
        offsets,
        ids,
        object_graphs,
        [row[3] for row in rows if with_embeddings],
    )


def _add_presence_facts(
    records: Records, fact_graphs: Ints, object_graphs: Ints, starts: Ints
) -> tuple[Records, Ints]:
    """Score the objects of version 1 graphs by their best relation, else by the graph's worst."""
    floors, offsets = np.ones(len(starts), np.float32), starts.take(fact_graphs)
    fact_scores = np.ascontiguousarray(records["score"])
    np.minimum.at(floors, fact_graphs, fact_scores)
    scores, is_missing = floors.take(object_graphs), np.ones(len(object_graphs), bool)
    for role in ("subject", "object"):
        np.maximum.at(scores, offsets + records[role], fact_scores)
    is_missing[(offsets + records["subject"])[records["predicate"] == PRESENCE]] = False
    rows = np.flatnonzero(is_missing)
    facts = _build_presence_facts(rows - starts[object_graphs[rows]], scores[rows])
    return np.concatenate([records, facts]), np.concatenate([fact_graphs, object_graphs[rows]])
