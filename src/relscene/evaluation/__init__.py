"""Scene graph metrics under named protocols, and their reports. Does not import torch.

``scoring`` is the entry point. ``ground_truth`` and ``graph_table`` convert graphs to arrays,
``accumulator`` matches the predictions in one pass, and ``recall``, ``precision``, ``display``
and ``attributes`` compute the metrics. ``diagnostics`` and ``false_negatives`` explain them.
"""

from relscene.evaluation.html_report import as_html
from relscene.evaluation.report import Comparison, Report, compare
from relscene.evaluation.scoring import evaluate
from relscene.evaluation.text_report import as_text

__all__ = ["Comparison", "Report", "as_html", "as_text", "compare", "evaluate"]
