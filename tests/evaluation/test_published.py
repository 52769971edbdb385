"""Tests against metrics and lists produced by other implementations."""

import json

import pytest
from evaluation.cases import A, B, make_prediction, make_truth, run_evaluation

from relscene.datasets import open_dataset, read_vocabulary
from relscene.evaluation import evaluate
from relscene.evaluation.list_files import read_groups, read_triplets


@pytest.fixture(scope="module")
def training_set(data):
    return open_dataset(data / "vrd", split="train")


@pytest.mark.parametrize(("protocol", "tolerance"), [("vg", 0.01), ("vrd", 0.05)])
def test_metrics_match_reference_values(data, training_set, protocol, tolerance):
    directory = data / "evaluator"
    expected = json.loads((directory / "expected.json").read_text())[protocol]
    result = evaluate(
        directory / "truth.jsonl",
        directory / "predictions.jsonl",
        protocol=protocol,
        vocabulary=training_set.vocabulary,
        seen=training_set,
        resamples=0,
    )
    assert {name: result.metrics[name] for name in expected} == pytest.approx(
        expected, abs=tolerance
    )
    assert (result.images, result.divisor, result.warnings) == (145, 70, [])


def test_published_vg150_lists_are_read(data):
    directory = data / "vg150"
    vocabulary = read_vocabulary(directory / "VG-SGG-dicts.json")
    groups = read_groups(directory / "head_body_tail.json")
    unseen = read_triplets(directory / "zeroshot_triplets.json", vocabulary)
    names = json.loads((directory / "VG-SGG-dicts.json").read_text())
    labels, predicates = names["idx_to_label"], names["idx_to_predicate"]
    ids = json.loads((directory / "zeroshot_triplets.json").read_text())
    assert unseen == [(labels[str(s)], predicates[str(p)], labels[str(o)]) for s, o, p in ids]

    subject, predicate, target = unseen[0]
    objects = [(subject, A), (target, B)]
    true = make_truth(*((0, name, 1) for name in vocabulary.predicates), objects=objects)
    result = run_evaluation(
        true,
        make_prediction((0, predicate, 1), objects=objects),
        vocabulary=vocabulary,
        groups=groups,
        unseen=unseen[:1],
    )
    assert result.metrics["zR@20"] == 100
    assert {row.name: row.group for row in result.predicates} == {
        name: group for group, names in groups.items() for name in names
    }
