"""Column validation gives the records and issues of item validation."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relscene.datasets import record_batches
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import Attributes, Id, Record


class Item(Record):
    id: Id
    score: float | None = None
    attributes: Attributes = ()


VALUES = st.sampled_from([1, 1, 1.0, "1", "a", 0.5, float("nan"), None, ["red"], {}])
OPTIONAL_KEYS = dict.fromkeys(("score", "attributes", "Score", "segmentation"), VALUES)
ITEMS = st.fixed_dictionaries({"id": VALUES}, optional=OPTIONAL_KEYS) | VALUES


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(ITEMS, max_size=5))
def test_batches_equal_single_records(values):
    def summarize_records(context, records):
        rows = [record and (record.id, record.score, record.attributes) for record in records]
        return repr(rows), list(context._issues), context.ignored_fields

    single, batched = ReaderContext(Path("a.json")), ReaderContext(Path("a.json"))
    expected = [single.parse_record(Item, value, f"items[{i}]") for i, value in enumerate(values)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(record_batches, "BATCH_SIZE", 2)
        actual = [row[2] for row in record_batches.consume_records(batched, Item, values, "items")]
    assert summarize_records(batched, actual) == summarize_records(single, expected)
    assert values == []
