import json
from functools import partial

import pytest

from relscene.errors import DataError
from relscene.evaluation.list_files import read_groups, read_triplets
from relscene.structures.vocabulary import Vocabulary

read_with_vocabulary = partial(
    read_triplets, vocabulary=Vocabulary(["person", "horse"], ["on", "by", "ride"])
)


@pytest.fixture
def write_json(tmp_path):
    def write_value(value):
        (path := tmp_path / "list.json").write_text(json.dumps(value))
        return path

    return write_value


def test_triplets_are_read_as_names_or_ids(write_json):
    rows = [["person", "ride", "horse"], [1, 2, 3], ["1", "2", "3"], [1.0, 2.0, 3.0]]
    assert read_with_vocabulary(write_json(rows)) == [("person", "ride", "horse")] * 4


@pytest.mark.parametrize(
    ("read_file", "value", "message"),
    [
        (read_with_vocabulary, {}, "expected a list of triplets"),
        (
            read_with_vocabulary,
            [["person", "ride"]],
            "triplet 0: expected three names or three ids",
        ),
        (
            read_with_vocabulary,
            [[1, 2, 3], [0, 1, 2]],
            "triplet 1: .* from 1 to 2, then a predicate from 1 to 3",
        ),
        (read_with_vocabulary, [[1, 3, 2]], "triplet 0: .* from 1 to 2"),
        (partial(read_triplets, vocabulary=None), [[1, 2, 3]], "--vocabulary"),
        (read_groups, ["on"], 'expected {"head"'),
        (read_groups, {"head": "on"}, 'expected {"head"'),
    ],
)
def test_error_names_file_and_item(write_json, read_file, value, message):
    with pytest.raises(DataError, match=rf"list\.json.*{message}"):
        read_file(write_json(value))
