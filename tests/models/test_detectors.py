"""NMS, flip merging, and box precision under autocast."""

import numpy as np
import torch
import untrained
from hypothesis import given
from hypothesis import strategies as st

from relscene.models.box_ops import assign_nms_clusters
from relscene.models.detectors.base import Detections
from relscene.models.detectors.dense import merge_detections
from relscene.models.detectors.rcnn import RcnnConfig, RcnnDetector
from relscene.structures import boxes as numpy_boxes


def create_detections(boxes, labels, scores):
    scores = torch.tensor([scores])
    return Detections(torch.tensor([boxes]), torch.eye(2)[labels][None], scores, scores)


@given(st.integers(0, 2**32))
def test_nms_clusters_equal_the_sequential_algorithm(seed):
    rng = np.random.default_rng(seed)
    boxes = np.sort(rng.random((12, 2, 2), np.float32), axis=1).reshape(12, 4)
    labels, valid = rng.choice([0, 1, 1999], 12), rng.random(12) < 0.8
    clusters = assign_nms_clusters(*(torch.tensor(x)[None] for x in (boxes, labels, valid)), 0.2)[0]
    conflicts = numpy_boxes.build_duplicate_matrix(boxes[valid], labels[valid], 0.2)
    owners = numpy_boxes.assign_nms_clusters(conflicts, -np.arange(valid.sum(), dtype=float))
    expected = np.zeros((12, 12), bool)
    expected[np.flatnonzero(valid)[owners], np.flatnonzero(valid)] = True
    assert np.array_equal(clusters, expected)


def test_merging_averages_shared_objects_and_halves_the_others():
    original = create_detections([[0.1, 0.1, 0.3, 0.5]] * 3, [0, 1, 0], [0.6, 0.8, 0])
    boxes = [[0.1, 0.1, 0.3, 0.6], [0.7, 0.1, 0.9, 0.5], [0, 0, 1, 1]]
    merged = merge_detections(original, create_detections(boxes, [0] * 3, [0.6, 0.2, 0]))
    assert merged.probabilities.argmax(-1).tolist() == [[0, 1, 0]]
    assert np.allclose(merged.ranking_scores, [[0.6, 0.4, 0.1]])
    assert np.allclose(merged.boxes[0, [0, 2]], [[0.1, 0.1, 0.3, 0.55], [0.7, 0.1, 0.9, 0.5]])


@torch.no_grad()
def test_rcnn_anchors_and_boxes_are_exact_under_autocast():
    detector = RcnnDetector(RcnnConfig(width=8, proposals=30, anchor_sizes=[37]), 2).eval()
    # With zero weights the boxes depend on the anchors and the biases alone.
    for name, parameter in detector.named_parameters():
        parameter.copy_(0.1 * torch.randn_like(parameter) * name.endswith("bias"))
    features = {
        "rcnn_level_16": torch.zeros(1, 512, 2, 80),
        "rcnn_sizes": torch.tensor([[32, 1280]]),
    }
    detector.rpn.head.conv[0][0].bias.zero_()
    expected = detector.detect_objects(features).boxes
    with torch.autocast("cpu", torch.bfloat16):
        features["rcnn_level_16"] = features["rcnn_level_16"].bfloat16()
        assert torch.equal(detector.detect_objects(features).boxes, expected)


@torch.no_grad()
def test_dense_boxes_are_exact_under_autocast():
    head = untrained.build_random_model(untrained.two_stage()).detector.members[0]
    maps, cells = head(torch.randn(1, 37, 16)), torch.arange(36)[None]

    def predict_boxes():
        return head.refine_boxes(maps, head.regress_boxes(maps, cells, cells % 4), cells % 4).boxes

    with torch.autocast("cpu", torch.bfloat16):
        actual = predict_boxes()
    assert torch.equal(actual, predict_boxes())
