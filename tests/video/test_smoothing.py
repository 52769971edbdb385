"""Smoothing, on textured frames with scripted predictions at two samples per second."""

from functools import cache

import numpy as np
import pytest
from PIL import Image

from relscene.inference.postprocessing import PostProcessConfig
from relscene.structures.graph import SceneGraph
from relscene.video.motion import MotionEstimator
from relscene.video.samples import FramePrediction, Sample
from relscene.video.smoothing import track_samples

BOXES = np.array([[50, 8, 70, 40], [66, 20, 82, 36]])
both_modes = pytest.mark.parametrize("is_causal", [False, True])


@cache
def make_texture(seed, maximum=(255, 255, 90)):
    pixels = np.random.default_rng(seed).integers(0, maximum, (8, 28, 3), np.uint8)
    return Image.fromarray(pixels).resize((168, 48), Image.Resampling.BICUBIC)


def get_boxes(index):
    return BOXES - [1.5 * index, 0, 1.5 * index, 0]


def render_pan(index, texture=None):
    left = 1.5 * index
    return (texture or make_texture(0)).resize((96, 48), box=(left, 0, left + 96, 48))


def paint_cup(image, index, color):
    image.paste(color, tuple(get_boxes(index)[1].round().astype(int)))
    return image


def render_action(index):
    """A pan in which the cup's pixels change in every frame."""
    return paint_cup(render_pan(index), index, ("black", "white")[index % 2])


def smooth_script(script, render, *, is_causal=False, labels=None, **options):
    """Return the smoothed samples. In ``script``, x is a detection, o a weak candidate, . no
    relation, and _ no cup.
    """
    estimator, samples = MotionEstimator(), []
    for index, code in enumerate(script):
        candidates = SceneGraph(
            [labels[index] if labels else "man", "cup"],
            get_boxes(index * options.get("is_panning", True)),
            [[0, 1]],
            ["holding"],
            object_scores=[0.9, 0.9],
            relation_scores=[{"x": 0.8, "o": 0.5}.get(code, 0.1)],
            width=96,
            height=48,
        )
        graph = candidates if code == "x" else candidates.keep_relations([])
        graph = graph.keep_objects([0]) if code in "o_" else graph
        prediction = FramePrediction(graph, graph if code == "_" else candidates)
        motion = estimator.estimate_motion(render(index), index / 2)
        samples.append(Sample(index, index / 2, motion, prediction))
    config = PostProcessConfig(threshold=options.get("threshold", 0.5))
    smooth = options.get("smooth", True)
    return list(track_samples(samples, config, smooth=smooth, is_causal=is_causal))


def format_timeline(samples):
    return "".join("x" if sample.graph.predicates else "." for sample in samples)


def test_flickering_relation_lasts_the_whole_pan():
    samples = smooth_script("___xxxx....xxxxxx___", render_pan)
    assert format_timeline(samples) == "x" * 20
    assert {sample.track_ids for sample in samples} == {(1, 2)}
    for index in 0, 19:  # the undetected cup follows the camera
        expected = get_boxes(index)[1]
        assert samples[index].graph.boxes[1] == pytest.approx(expected, abs=1.5)


def test_live_smoothing_uses_no_later_frame():
    script = "__xxxx...xx___"
    samples = smooth_script(script, render_pan, is_causal=True)
    assert format_timeline(samples) == "...xxxxxxxxxxx"
    assert smooth_script(script[:5], render_pan, is_causal=True) == samples[:5]


@both_modes
@pytest.mark.parametrize(
    ("script", "render"), [("....x....xx...", render_pan), ("....x.....x...", render_action)]
)
def test_sporadic_relation_is_suppressed(script, render, is_causal):
    assert "x" not in format_timeline(smooth_script(script, render, is_causal=is_causal))


@both_modes
def test_weak_candidates_bridge_a_gap_in_motion(is_causal):
    samples = smooth_script("xxxooooxxx", render_action, is_causal=is_causal)
    timeline = format_timeline(samples)
    assert timeline == ("xxxxxx.xxx" if is_causal else "x" * 10)
    assert {sample.track_ids[1] for sample in samples if sample.graph.predicates} == {2}


@pytest.mark.parametrize(
    ("code", "is_causal", "extra_count"),
    [(".", False, 0), (".", True, 1), ("o", False, 2), ("o", True, 3), ("_", True, 0)],
)
def test_relation_ends_within_two_seconds_of_a_visible_change(code, is_causal, extra_count):
    def render_frame(index):  # the cup changes once, and is static again afterwards
        return paint_cup(render_pan(index), index, "blue") if index >= 8 else render_pan(index)

    samples = smooth_script("x" * 8 + code * 12, render_frame, is_causal=is_causal)
    assert format_timeline(samples) == ("x" * (8 + extra_count)).ljust(20, ".")


def test_short_event_keeps_its_times():
    assert format_timeline(smooth_script("......xx......", render_action)) == "......xx......"


@both_modes
def test_undetected_relation_expires_in_a_static_scene(is_causal):
    script = "x" * 24 + "." * 20
    samples = smooth_script(script, lambda _: render_pan(0), is_causal=is_causal, is_panning=False)
    timeline = format_timeline(samples)
    assert timeline.startswith("x" * 24) and timeline.endswith("..")


@both_modes
@pytest.mark.parametrize("script", ["xxxxoooo", "ooooxxxx", "xxxxxxxx"])
def test_nothing_crosses_a_cut(script, is_causal):
    def render_frame(index):
        return render_pan(index, make_texture(1, (90, 255, 255)) if index >= 4 else None)

    samples = smooth_script(script, render_frame, is_causal=is_causal)
    assert format_timeline(samples) == script.replace("o", ".")
    assert set(samples[3].track_ids).isdisjoint(samples[4].track_ids)


def test_track_gets_its_majority_label():
    samples = smooth_script("xxxxx", render_pan, labels=["boy", "man", "man", "person", "man"])
    assert {(s.graph.labels[0], s.track_ids[0]) for s in samples} == {("man", 1)}


@pytest.mark.parametrize("options", [{"smooth": False}, {"threshold": 0}])
def test_smoothing_can_be_disabled(options):
    assert format_timeline(smooth_script("xx.x.x", render_pan, **options)) == "xx.x.x"


@pytest.mark.parametrize("rate", [2, 20])
def test_slow_local_change_is_detected_at_any_rate(rate):
    estimator, motions = MotionEstimator(), []
    for index in range(rate + 1):
        image = render_pan(0)
        image.paste((60 * index // rate,) * 3, tuple(BOXES[1]))
        motions.append(estimator.estimate_motion(image, index / rate))
    assert all(motion.is_static(np.array([0, 0, 40, 40])) for motion in motions[1:])
    assert not all(motion.is_static(BOXES[1]) for motion in motions[1:])
