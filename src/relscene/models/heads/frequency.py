"""How often each predicate joins two classes (Zellers et al. 2018).

FREQ is this table alone. Motifs adds its logarithm to the logits, and EASG a gated form.
Shapes: K table entries, R pairs, C classes, P predicates. Column P is "no relation".
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.errors import ModelError
from relscene.structures import boxes as numpy_boxes
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary


def count_triplets(
    graphs: Iterable[SceneGraph], vocabulary: Vocabulary, *, overlap: bool
) -> Tensor:
    """Return sorted rows (K, 4) of subject class, object class, predicate and count.

    As in the paper, "no relation" counts every pair, including the related ones. With ``overlap``
    only overlapping pairs count, but all pairs of a graph without any count as "no relation".
    """
    counts: Counter[tuple[Any, ...]] = Counter()
    for graph in graphs:
        classes = [vocabulary.find_object(label) for label in graph.labels]
        is_pair = is_counted = ~np.eye(len(classes), dtype=bool)
        if overlap:
            is_counted = is_pair & (numpy_boxes.iou_matrix(graph.boxes, graph.boxes) > 0)
        pairs = np.argwhere(is_counted if is_counted.any() else is_pair).tolist()
        counts.update((classes[i], classes[j], len(vocabulary.predicates)) for i, j in pairs)
        counts.update(
            (classes[i], classes[j], vocabulary.find_predicate(predicate))
            for (i, j), predicate in zip(graph.pairs.tolist(), graph.predicates, strict=True)
            if is_counted[i, j]
        )
    rows = sorted((*key, count) for key, count in counts.items() if None not in key)
    return torch.tensor(rows, dtype=torch.int32).reshape(-1, 4)


class PriorTables(nn.Module):
    """The sparse frequency table, and the word vector of each class if ``word_width`` is set."""

    def __init__(self, vocabulary: Vocabulary, smoothing: float, word_width: int | None) -> None:
        super().__init__()
        self.class_count, self.predicate_count = len(vocabulary.objects), len(vocabulary.predicates)
        self.smoothing = smoothing
        self.counts: Tensor = nn.Buffer(torch.zeros(0, 4, dtype=torch.int32))
        if word_width:
            self.words = nn.Buffer(torch.zeros(self.class_count, word_width))
        self.register_load_state_dict_pre_hook(_resize_counts)  # type: ignore[no-untyped-call]

    def encode_class_pairs(self, subject_classes: Tensor, object_classes: Tensor) -> Tensor:
        """Return an index below C * C for each class pair, or C * C if a class is -1."""
        is_known = (subject_classes >= 0) & (object_classes >= 0)
        codes = subject_classes * self.class_count + object_classes
        return torch.where(is_known, codes, self.class_count**2)

    def build_table(self) -> tuple[Tensor, Tensor]:
        """Return the table row (C * C + 1,) of each class pair, and the counts (K + 1, P + 1).

        Memory is linear in K. An exported graph folds this into constants.
        """
        # One more entry gives unknown class pairs a row of zeros.
        entries = F.pad(self.counts.long(), (0, 0, 0, 1))
        codes = self.encode_class_pairs(self.counts[:, 0].long(), self.counts[:, 1].long())
        codes = F.pad(codes, (0, 1), value=self.class_count**2)
        indices = torch.arange(len(codes), device=codes.device)
        rows = codes.new_full((self.class_count**2 + 1,), len(codes) - 1)
        rows = rows.scatter_reduce(0, codes, indices, "amin")
        column_count = self.predicate_count + 1
        table = torch.zeros(len(codes) * column_count, device=codes.device)
        table = table.scatter(0, rows[codes] * column_count + entries[:, 2], entries[:, 3].float())
        return rows, table.reshape(-1, column_count)

    def compute_frequencies(self, pair_codes: Tensor, excluded: Tensor | None = None) -> Tensor:
        """(R,) -> smoothed probabilities (R, P + 1), without the counts in ``excluded``."""
        rows, table = self.build_table()
        totals = table.sum(0)
        pseudocounts = self.smoothing * totals / totals.sum().clamp(min=1)
        pseudocounts = pseudocounts + F.pad(totals.new_ones(1), (self.predicate_count, 0))
        counts = F.embedding(rows.index_select(0, pair_codes), table)
        if excluded is not None:
            counts = (counts - excluded).clamp(min=0)
        counts = counts + pseudocounts
        return counts / counts.sum(-1, keepdim=True)


def compute_log_frequencies(frequencies: Tensor) -> Tensor:
    """Return the logarithm, with the offset by which Motifs bounds that of a zero count."""
    return (frequencies + 1e-3).log()


def _resize_counts(tables: PriorTables, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Validate the stored counts, whose number depends on the training data."""
    if (counts := state.get(prefix + "counts")) is None:
        return
    limits = [tables.class_count - 1, tables.class_count - 1, tables.predicate_count]
    rows = counts.numpy(force=True)
    is_table = rows.ndim == 2 and rows.shape[1] == 4 and rows.dtype.kind == "i"
    if not is_table or (rows < 0).any() or (rows[:, :3] > limits).any():
        raise ModelError(f"tensor '{prefix}counts' has entries outside the model's vocabulary")
    if counts.shape != tables.counts.shape:
        tables.counts = tables.counts.new_empty(counts.shape)
