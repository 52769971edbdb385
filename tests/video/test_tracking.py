from relscene.structures.graph import SceneGraph
from relscene.video.tracking import Tracker


def make_graph(*objects):
    """Each object is a label, a left edge and an optional size."""
    boxes = [[x, 0, x + (size or [100])[0], (size or [100])[0]] for _, x, *size in objects]
    return SceneGraph([label for label, *_ in objects], boxes)


def test_crossing_objects_keep_ids_in_any_order():
    tracker = Tracker()
    for step in range(8):
        order = 1 if step % 2 == 0 else -1
        people = [("person", 60 * step), ("person", 400 - 60 * step)][::order]
        assert tracker.assign_ids(make_graph(*people), step / 2) == (1, 2)[::order]


def test_id_survives_only_a_short_absence():
    tracker = Tracker()
    expected_ids = {0: 1, 3: 1, 12: 2}
    for step in range(13):
        graph = make_graph(("dog", 0)) if step in expected_ids else make_graph()
        assert tracker.assign_ids(graph, step / 2) == (
            (expected_ids[step],) if step in expected_ids else ()
        )


def test_distant_samples_match():
    tracker = Tracker()
    assert [tracker.assign_ids(make_graph(("dog", 0)), time) for time in (0, 10, 20)] == [(1,)] * 3


def test_different_label_position_or_size_starts_new_track():
    tracker = Tracker()
    tracker.assign_ids(make_graph(("dog", 0), ("road", 1000)), 0)
    next_graph = make_graph(("chair", 0), ("dog", 400), ("dog", 0, 20), ("street", 1000))
    assert tracker.assign_ids(next_graph, 0.5) == (3, 4, 5, 2)
