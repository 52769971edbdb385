"""The row layout of an open-vocabulary model's ``TextEmbeddings``."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A floor that no learned log prior falls below.
NO_PRIOR_FLOOR = -30.0


class Category(IntEnum):
    """What decides which attributes an object may have."""

    UNKNOWN = 0  # not a built-in name
    PERSON = 1  # a person, or an attribute of persons
    COLOR = 2
    UNCOLORED = 3  # skin and scenery, whose colors are not stated
    OTHER = 4


class NameTable[Array](NamedTuple):
    """The names of one kind that compete for a region or pair, one row each.

    Rows outnumber the caller's names: built-in names stay as distractors, so that an unlisted
    object is left out instead of being renamed. Indices are stored as floats.
    """

    embeddings: Array  # (rows, E); a predicate has its phrase's followed by its verb's
    log_priors: Array  # (rows,); for a predicate, a floor on the learned prior
    learned_indices: Array  # (rows,): 1-based index of the name's own weights, or 0
    output_indices: Array  # (rows,): the caller's name that the row counts toward, or -1
    group_indices: Array  # (rows,): an object's broadest output name or -1; a predicate's verb
    categories: Array  # (rows,): a ``Category``
    is_native: Array  # (rows,): 1 for a name that follows the main dataset's conventions


def pack_name_table(table: NameTable[NDArray[Any]]) -> NDArray[np.float32]:
    """Return the fields as the columns of one matrix."""
    return np.column_stack(table).astype(np.float32, copy=False)


def unpack_name_table(matrix: Any) -> NameTable[Any]:
    """Invert ``pack_name_table``, for an array or a tensor."""
    column_count = len(NameTable._fields) - 1
    columns = (matrix[:, index] for index in range(-column_count, 0))
    return NameTable(matrix[:, :-column_count], *columns)
