"""The claims measure."""

import json

import numpy as np

from relscene import SceneGraph
from relscene.evaluation.claims import compute_auc, list_claims, read_usual_claims


def test_usual_claims_about_present_objects_are_true_if_labeled(tmp_path):
    image = {"actions": [0, 1, 1, 2], "objects": [1, 1, 0, 1]}
    content = {
        "annotations": [image] * 10 + [{"actions": [0], "objects": [2]}],
        "classes": ["ride instr", "hold obj", "look obj"],
        "objects": ["person", "horse", "dog"],
    }
    (path := tmp_path / "actions.json").write_text(json.dumps(content))
    graph = SceneGraph(["person", "horse", "dog"], [[0, 0, 1, 1]] * 3, [[0, 1]], ["riding"])
    assert list_claims(graph, read_usual_claims(path)) == {
        ("person", "holding", "horse"): False,
        ("person", "riding", "horse"): True,
    }


def test_auc_counts_a_tie_as_half():
    assert (
        compute_auc(np.array([0.9, 0.5, 0.5, 0.1]), np.array([True, True, False, False])) == 0.875
    )
