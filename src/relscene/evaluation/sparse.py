"""A sparse matrix for bootstrap resampling. SciPy would add 140 MB to the base install."""

from itertools import pairwise

import numpy as np

from relscene.structures.boxes import Floats, Ints

_BLOCK_ROW_COUNT = 32


class SparseMatrix:
    """Entries at (``rows``, ``columns``) with ``values``, or 1. Repeated entries are summed."""

    def __init__(
        self, rows: Ints, columns: Ints, row_count: int, values: Floats | None = None
    ) -> None:
        self._row_count, self._blocks = row_count, []
        order = np.argsort(rows, kind="stable")
        starts = range(0, row_count + _BLOCK_ROW_COUNT, _BLOCK_ROW_COUNT)
        for start, stop in pairwise(np.searchsorted(rows[order], starts)):
            entries = order[start:stop]
            used_columns, indices = np.unique(columns[entries], return_inverse=True)
            cells = rows[entries] % _BLOCK_ROW_COUNT * len(used_columns) + indices
            weights = None if values is None else values[entries]
            self._blocks.append((used_columns, cells.astype(np.int32), weights))

    def __matmul__(self, matrix: Floats) -> Floats:
        """Multiply each block of rows as a dense matrix over only the columns that it uses."""
        products = [
            np.bincount(cells, weights, _BLOCK_ROW_COUNT * len(columns))
            .astype(matrix.dtype)
            .reshape(_BLOCK_ROW_COUNT, len(columns))
            @ matrix[columns]
            for columns, cells, weights in self._blocks
        ]
        return np.concatenate(products)[: self._row_count]
