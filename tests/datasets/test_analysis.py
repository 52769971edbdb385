import json
import random
from collections import Counter

import pytest

from relscene.datasets.analysis import Analyzer
from relscene.datasets.analysis_summary import build_analysis_record, format_analysis
from relscene.datasets.frequency_baseline import FOLD_COUNT, ROLES, assign_folds, evaluate_baselines
from relscene.datasets.motifs import MAX_PAIRED_RELATIONS, Motif, MotifThresholds, mine_motifs
from relscene.datasets.predicate_types import classify_predicate
from relscene.structures.graph import SceneGraph

RIDE, HAT = ("man", "ride", "horse"), ("man", "wear", "hat")
TAIL, WINDOW = ("horse", "has", "tail"), ("window", "on", "house")
SKY = ("sky", "above", "road")


def build_graph(triplets):
    """Return a graph with two separate boxes per triplet."""
    labels = [name for subject, _, target in triplets for name in (subject, target)]
    pairs = [[2 * index, 2 * index + 1] for index in range(len(triplets))]
    return SceneGraph(labels, [[0, 0, 9, 9]] * len(labels), pairs, [item[1] for item in triplets])


def analyze_graphs(graphs):
    analyzer = Analyzer()
    for number, item in enumerate(graphs):
        analyzer.add_graph(item, f"{number}.jpg")
    return analyzer.compute_analysis(Counter(name for item in graphs for name in item.predicates))


def index_triplets(scenes):
    triplets = list(dict.fromkeys(item for scene in scenes for item in scene))
    return triplets, [[triplets.index(item) for item in scene] for scene in scenes]


def compute_accuracies(scenes):
    results = evaluate_baselines(
        *index_triplets(scenes), [index % FOLD_COUNT for index in range(len(scenes))]
    )
    return {(item.role, item.given_roles): (item.top_1, item.top_5) for item in results}


def find_motifs(scenes, count=5, lift=2):
    return mine_motifs(*index_triplets(scenes), MotifThresholds(count, lift))


def format_lines(scenes):
    return [
        " ".join(line.split())
        for line in format_analysis(analyze_graphs(list(map(build_graph, scenes))))
    ]


@pytest.mark.parametrize(
    ("predicate_type", "names"),
    [
        ("geometric", ["on", "be on", "In_Front_Of", "to the left of", "in/on", "contains"]),
        ("possessive", ["has", "have a", "of", "with", "wearing", "part of", "belongs to"]),
        ("semantic", ["rid", "sitting on", "carries", "parked on", "cut with", "hold obj"]),
        ("other", ["and", "made of", "taller than"]),
        ("unclassed", ["auf", "骑", "a", "-", "not on", "sign on wall", "frobnicating"]),
    ],
)
def test_predicate_types(predicate_type, names):
    assert {name: classify_predicate(name) for name in names} == dict.fromkeys(
        names, predicate_type
    )


def test_baseline_matches_a_manual_count():
    # Every fold leaves at least 4 hats against at most 3 horses.
    result = compute_accuracies([[HAT]] * 5 + [[RIDE]] * 3 + [[("dog", "eat", "bone")]])
    assert result["predicate", ()] == (5 / 9, 8 / 9)
    assert result["predicate", ("subject",)] == (5 / 9, 8 / 9)
    assert result["predicate", ("object",)] == (8 / 9, 8 / 9)
    assert result["subject", ()] == (8 / 9, 8 / 9)


def test_baseline_excludes_the_evaluated_image():
    scenes = [[(f"s{index}", f"p{index}", f"o{index}")] * 3 for index in range(10)]
    assert set(compute_accuracies(scenes).values()) == {(0, 0)}


def test_unseen_pair_backs_off_to_the_better_single_role():
    scenes = [[(f"s{index}", *[RIDE, HAT][index % 2][1:])] * 2 + [HAT, RIDE] for index in range(10)]
    assert compute_accuracies(scenes)["predicate", ("subject", "object")] == (1, 1)


def count_hits_naively(scenes, role):
    """Return top-1 and top-5 hits per context, by sorting every name for every relation."""
    a, b = (column for column in range(3) if column != role)
    hits = {given: [0, 0] for given in ((), (a,), (b,), (a, b))}

    def rank_names(training, triplet, *contexts):
        counts = [
            Counter(item[role] for item in training if all(item[c] == triplet[c] for c in given))
            for given in (*contexts, ())
        ]
        return sorted(counts[-1], key=lambda name: ([-item[name] for item in counts], name))

    for fold in range(FOLD_COUNT):
        training = [
            item
            for index, scene in enumerate(scenes)
            if index % FOLD_COUNT != fold
            for item in scene
        ]
        fit_counts = {
            c: sum(rank_names(training, t, (c,))[0] == t[role] for t in training) for c in (a, b)
        }
        for triplet in (item for scene in scenes[fold::FOLD_COUNT] for item in scene):
            for given, hit in hits.items():
                contexts = (
                    [given, (max(fit_counts, key=fit_counts.get),)] if len(given) == 2 else [given]
                )
                ranked = rank_names(training, triplet, *contexts)
                hit[0] += triplet[role] in ranked[:1]
                hit[1] += triplet[role] in ranked[:5]
    return hits


@pytest.mark.parametrize("seed", range(3))
def test_baseline_matches_a_naive_implementation(seed):
    rng = random.Random(seed)
    weights = [1 / rank for rank in range(1, 11)]
    scenes = [[tuple(rng.choices("abcdefghij", weights, k=3)) for _ in range(4)] for _ in range(12)]
    result = compute_accuracies(scenes)
    for column, role in enumerate(ROLES):
        for given, (top_1, top_5) in count_hits_naively(scenes, column).items():
            assert result[role, tuple(ROLES[item] for item in given)] == (top_1 / 48, top_5 / 48)


def test_folds_are_balanced_and_depend_only_on_names():
    names = [f"{number}.jpg" for number in range(20)]
    assert Counter(assign_folds(names)) == dict.fromkeys(range(FOLD_COUNT), 4)
    assert assign_folds(names[::-1]) == assign_folds(names)[::-1]
    assert assign_folds(names * 2) == assign_folds(names) * 2
    assert sorted(assign_folds([""] * FOLD_COUNT)) == list(range(FOLD_COUNT))


def test_motif_requires_count_and_lift():
    # Together in 5 of 40 images and each in 10, so 2.5 by chance: a lift of 2.
    scenes = [[RIDE, HAT]] * 5 + [[RIDE]] * 5 + [[HAT]] * 5 + [[SKY]] * 25
    assert find_motifs(scenes).motifs == [Motif((RIDE, HAT), 5)]
    assert find_motifs(scenes, count=6).motifs == []
    assert find_motifs(scenes, lift=2.1).motifs == []


def test_motifs_grow_and_subsumed_ones_are_omitted():
    scenes = [[RIDE, HAT, TAIL]] * 6 + [[SKY]] * 30
    assert find_motifs(scenes).motifs == [Motif((TAIL, RIDE, HAT), 6)]
    result = find_motifs(scenes + [[RIDE, HAT]] * 2 + [[]])
    assert result.motifs == [Motif((RIDE, HAT), 8), Motif((TAIL, RIDE, HAT), 6)]
    assert (result.image_count, result.image_counts_by_length) == (38, {2: 8, 3: 6})


def test_repeated_triplet_forms_a_motif_only_between_distinct_boxes():
    others = [build_graph([SKY])] * 30
    repeated = SceneGraph(["window", "house"], [[0, 0, 9, 9]] * 2, [[0, 1]] * 2, ["on"] * 2)
    assert analyze_graphs([repeated] * 6 + others).motifs.motifs == []
    assert analyze_graphs([build_graph([WINDOW] * 2)] * 6 + others).motifs.motifs == [
        Motif((WINDOW,) * 2, 6)
    ]


def test_planted_motifs_are_found_in_noise_and_counted_exactly():
    rng = random.Random(0)
    noise = [(f"thing {number}", "near", "wall") for number in range(60)]
    scenes = [rng.sample(noise, 4) for _ in range(600)]
    assert mine_motifs(*index_triplets(scenes)).motifs == []
    for planted in ([RIDE, HAT, TAIL], [RIDE, SKY], [WINDOW] * 3):
        for scene in rng.sample(scenes, 20):
            scene += planted
    result = mine_motifs(*index_triplets(scenes)).motifs
    assert {(TAIL, RIDE, HAT), (RIDE, SKY), (WINDOW,) * 3} <= {motif.triplets for motif in result}
    for triplets, images in result:
        assert images == sum(Counter(triplets) <= Counter(scene) for scene in scenes)


@pytest.mark.parametrize(
    ("images", "expected"), [(0, (5, 2)), (100, (5, 5)), (10_000, (20, 10)), (10**6, (50, 10))]
)
def test_thresholds_scale_with_image_count(images, expected):
    assert MotifThresholds.from_image_count(images) == expected


def test_pairing_limit_is_applied_and_reported():
    triplets = [(f"thing {number}", "near", "wall") for number in range(MAX_PAIRED_RELATIONS + 20)]
    scenes = [triplets] * 5 + [[SKY]] * 20
    assert [len(motif.triplets) for motif in find_motifs(scenes).motifs] == [MAX_PAIRED_RELATIONS]
    note = "note: only the 100 most frequent relations were paired in 5 of the images"
    assert note in format_lines(scenes)


def test_summary_lists_one_motif_per_triplet_set():
    lines = format_lines([[WINDOW] * 2] * 2 + [[WINDOW] * 4] * 6 + [[RIDE, HAT]] * 5 + [[SKY]] * 87)
    assert lines[lines.index("Of 100 images with relations") + 1 :] == [
        "13.0% contain one of 2 or more triplets",
        "6.0% contain one of 4 or more triplets",
        "Most frequent, by image count",
        "8 window on house (x2)",
        "5 man ride horse + man wear hat",
        "Longest",
        "6 window on house (x4)",
        "",
    ]


def test_control_characters_in_names_are_escaped():
    triplet = ("[red]a", "\x1b[2J", "b\nc")
    lines = format_lines([[triplet, HAT]] * 5 + [[SKY]] * 20)
    assert "5 [red]a \\x1b[2J b\\nc + man wear hat" in lines
    assert "16.7% unclassed \\x1b[2J" in lines


@pytest.mark.parametrize("scenes", [[], [[]], [[RIDE]], [[RIDE], []]])
def test_datasets_too_small_to_analyze(scenes):
    record = build_analysis_record(analyze_graphs(list(map(build_graph, scenes))))
    json.dumps(record, allow_nan=False)
    assert record["guessing"]["scores"] == record["motifs"]["found"] == []
    assert record["kinds"]["semantic"]["share"] == any(scenes)
    assert bool(format_lines(scenes)) == any(scenes)
