"""``from_arrays``: the arrays of any scene graph model as a ``SceneGraph``."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relscene.datasets.records import BACKGROUND_NAMES
from relscene.errors import DataError, UsageError
from relscene.structures.boxes import Floats, Ints
from relscene.structures.graph import SceneGraph

type Names = Sequence[str | None] | Mapping[int, str | None]

UNCONSTRAINED_TOP = 100  # the depth of the benchmarks' ranking without the graph constraint
_MAX_PROBABILITY = 1.001  # allows for rounding


def from_arrays(
    boxes: ArrayLike,
    labels: ArrayLike,
    pairs: ArrayLike = (),
    predicates: ArrayLike | None = None,
    *,
    object_names: Names | None = None,
    predicate_names: Names | None = None,
    object_scores: ArrayLike | None = None,
    predicate_scores: ArrayLike | None = None,
    multiply_scores: bool = True,
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
    box_size: tuple[float, float] | None = None,
    size: tuple[int, int] | None = None,
    image: str | os.PathLike[str] | None = None,
) -> SceneGraph:
    """Build one image's graph from lists, NumPy arrays or tensors. Relations are sorted by score.

    Args:
        boxes: (N, 4) in ``box_format``.
        labels: (N,) names, or indices into ``object_names``.
        pairs: (R, 2) indices of each subject and object.
        predicates: (R,) names, or indices into ``predicate_names``.
        object_names, predicate_names: A name of None or ``__background__`` marks the background,
            whose objects and relations are dropped.
        object_scores: (N,) probabilities.
        predicate_scores: (R,) probabilities of ``predicates``. Without ``predicates``, (R, P)
            probabilities of every name: the graph gets the best predicate of each pair, and the
            100 best triplets overall.
        multiply_scores: A relation's score is subject score x object score x predicate score.
            If false, ``predicate_scores`` are the scores of whole triplets.
        box_size: The width and height that ``boxes`` refer to, if not ``size``. (1, 1) means
            fractions of the image.
        size: The width and height of the upright image.
        image: The path that an evaluation matches the graph by.
    """
    corners = _convert_boxes(_parse_array(boxes, "boxes", (-1, 4)), box_format, box_size, size)
    label_table, label_ids = _encode_names(labels, object_names, "labels", "object_names")
    if len(label_ids) != len(corners):
        raise DataError(f"labels has {len(label_ids)} entries, but boxes has {len(corners)}")
    pair_ids = _validate_indices(_parse_array(pairs, "pairs", (-1, 2)), len(corners), "pairs")
    is_object = _find_foreground(label_table)[label_ids]
    pair_scores = is_object[pair_ids].all(axis=1).astype(float)
    if object_scores is not None:
        object_scores = _parse_scores(object_scores, "object_scores", (len(corners),))
        if multiply_scores:
            pair_scores *= object_scores[pair_ids].prod(axis=1)
    scores = None
    predicate_ids: Ints
    if predicates is None and len(pair_ids):
        if predicate_scores is None or predicate_names is None:
            raise UsageError("pairs requires predicates, or predicate_scores and predicate_names")
        table = _list_names(predicate_names)
        matrix = _parse_scores(predicate_scores, "predicate_scores", (len(pair_ids), len(table)))
        columns = np.flatnonzero(_find_foreground(table))
        rows, best_columns = _select_triplets(matrix[:, columns], pair_scores)
        pair_ids, predicate_ids = pair_ids[rows], columns[best_columns]
        scores = matrix[rows, predicate_ids] * pair_scores[rows]
    else:
        values = () if predicates is None else predicates
        table, predicate_ids = _encode_names(
            values, predicate_names, "predicates", "predicate_names"
        )
        if len(predicate_ids) != (count := len(pair_ids)):
            raise DataError(f"predicates has {len(predicate_ids)} entries, but pairs has {count}")
        if predicate_scores is not None:
            scores = pair_scores * _parse_scores(predicate_scores, "predicate_scores", (count,))
    order = np.argsort(np.zeros(len(pair_ids)) if scores is None else -scores, kind="stable")
    is_relation = _find_foreground(table)[predicate_ids] & is_object[pair_ids].all(axis=1)
    order = order[is_relation[order]]
    width, height = (None, None) if size is None else _parse_array(size, "size", (2,))
    return SceneGraph(
        label_table[label_ids[is_object]],
        corners[is_object],
        (np.cumsum(is_object) - 1)[pair_ids[order]],
        table[predicate_ids[order]],
        object_scores=None if object_scores is None else np.asarray(object_scores)[is_object],
        relation_scores=None if scores is None else scores[order],
        image=None if image is None else os.fspath(image),
        width=width,
        height=height,
    )


def _select_triplets(matrix: Floats, pair_scores: Floats) -> tuple[Ints, Ints]:
    """Return the rows and columns of each row's maximum and of the best triplets overall."""
    if not matrix.size:
        raise DataError("predicate_names has no name other than the background")
    scores = (matrix * pair_scores[:, None]).ravel()
    count = min(UNCONSTRAINED_TOP, len(scores))
    top_indices = np.argpartition(-scores, count - 1)[:count]
    row_maxima = np.arange(len(matrix)) * matrix.shape[1] + matrix.argmax(axis=1)
    return np.divmod(np.union1d(row_maxima, top_indices[scores[top_indices] > 0]), matrix.shape[1])


def _convert_boxes(
    boxes: Floats, box_format: str, box_size: ArrayLike | None, size: ArrayLike | None
) -> Floats:
    start, extent = boxes[:, :2], boxes[:, 2:]
    if box_format == "cxcywh":
        boxes = np.hstack([start - extent / 2, start + extent / 2])
    elif box_format == "xywh":
        boxes = np.hstack([start, start + extent])
    elif box_format != "xyxy":
        raise UsageError(f"box_format must be xyxy, xywh or cxcywh, not {box_format!r}")
    if box_size is None:
        return boxes
    if size is None or not ((extent := _parse_array(box_size, "box_size", (2,))) > 0).all():
        raise UsageError(f"box_size must be positive and requires size; got {box_size!r}, {size!r}")
    return (boxes * np.tile(_parse_array(size, "size", (2,)) / extent, 2)).round(6)


def _detach_tensor(values: Any) -> Any:
    """Return a tensor as a list, which works for every device and dtype."""
    return values.tolist() if hasattr(values, "detach") else values


def _parse_array(values: ArrayLike, parameter: str, shape: tuple[int, ...]) -> Floats:
    """Return a float array of ``shape``, whose first dimension may be -1 for any length."""
    try:
        array = np.asarray(_detach_tensor(values), np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{parameter} must be an array of numbers: {error}") from error
    if not array.size and shape[0] <= 0:
        return array.reshape(0, *shape[1:])
    if not array.ndim or array.shape[1:] != shape[1:] or shape[0] not in (-1, len(array)):
        expected = str(shape).replace("-1", "N")
        raise DataError(f"{parameter} must have the shape {expected}, not {array.shape}")
    return array


def _parse_scores(values: ArrayLike, parameter: str, shape: tuple[int, ...]) -> Floats:
    scores = _parse_array(values, parameter, shape)
    if len(invalid := scores[~((scores >= 0) & (scores <= _MAX_PROBABILITY))]):
        raise DataError(f"{parameter} must be probabilities from 0 to 1, not {invalid[0]:g}")
    return scores.clip(max=1)


def _validate_indices(values: Floats, count: int, parameter: str) -> Ints:
    if len(invalid := values[~((values >= 0) & (values < count) & (values == values.round()))]):
        raise DataError(f"{parameter} must be indices from 0 to {count - 1}, not {invalid[0]:g}")
    return values.astype(np.int64)


def _list_names(names: Names) -> NDArray[np.object_]:
    """Return the names by index. An index that a mapping lacks is background."""
    if isinstance(names, Mapping):
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index.get(index) for index in range(max(by_index, default=-1) + 1)]
    return np.array(list(names), object)


def _encode_names(
    values: Any, names: Names | None, parameter: str, names_parameter: str
) -> tuple[NDArray[np.object_], Ints]:
    """Return a table of names, and the index of each of ``values`` in it."""
    if names is not None:
        table = _list_names(names)
        return table, _validate_indices(
            _parse_array(values, parameter, (-1,)), len(table), parameter
        )
    table = np.array(_detach_tensor(values), object)
    if table.ndim != 1 or not all(isinstance(name, str) for name in table):
        raise UsageError(f"{parameter} must be a list of names, unless {names_parameter} is given")
    return table, np.arange(len(table))


def _find_foreground(names: NDArray[np.object_]) -> NDArray[np.bool_]:
    return np.array([n is not None and str(n).lower() not in BACKGROUND_NAMES for n in names], bool)
