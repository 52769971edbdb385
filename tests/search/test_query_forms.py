"""Every form of query, answered from graphs without embeddings."""

from pathlib import Path

import pytest

from relscene import SceneGraph, write_graphs

LEFT, RIGHT, SMALL = [0, 0, 30, 90], [60, 0, 100, 100], [5, 0, 15, 10]


@pytest.fixture(autouse=True)
def indexed_graphs(index, tmp_path):
    def build_graph(image, objects, relations=()):
        return SceneGraph(
            [text.split()[-1] for text in objects],
            list(objects.values()),
            [relation[::2] for relation in relations],
            [relation[1] for relation in relations],
            attributes=[text.split()[:-1] for text in objects],
            image=image,
            width=100,
            height=100,
        )

    graphs = [
        build_graph("dogs", {"brown dog": LEFT, "black dog": RIGHT}),
        build_graph("chase", {"brown dog": RIGHT, "boy": LEFT}, [(0, "chasing", 1)]),
        build_graph("dress", {"smiling woman": LEFT, "red dress": LEFT}, [(0, "in", 1)]),
        build_graph("helmet", {"man": LEFT, "blue helmet": SMALL}, [(0, "wearing", 1)]),
        build_graph("surf", {"man": RIGHT, "wave": LEFT}, [(0, "surfing on", 1)]),
    ]
    write_graphs(tmp_path / "graphs.jsonl", graphs)
    index.update(tmp_path / "graphs.jsonl")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("the dog", {"dogs": "brown dog.1", "chase": "brown dog.1"}),
        ("a black dog", {"dogs": "black dog.1"}),
        ("a green dog", {}),
        ("dog that is not brown", {"dogs": "black dog.1"}),
        ("woman in a red dress", {"dress": "smiling woman.1 in red dress.1"}),
        ("people surfing", {"surf": "man.1 surfing on wave.1"}),
        ("a woman is smiling", {"dress": "smiling woman.1"}),
        ("the dog on the left", {"dogs": "brown dog.1"}),
        ("the largest dog", {"dogs": "black dog.1", "chase": "brown dog.1"}),
        ("two dogs", {"dogs": "brown dog.1, black dog.2"}),
        ("three dogs", {}),
        ("man without a helmet", {"surf": "man.1"}),
        ("man without a red helmet", {"helmet": "man.1", "surf": "man.1"}),
        ("a dog and no people", {"dogs": "brown dog.1"}),
        ("no people", {"dogs": ""}),
        ("what is the dog chasing?", {"chase": "brown dog.1 chasing boy.1"}),
        ("A boy is chased by a brown dog.", {"chase": "brown dog.1 chasing boy.1"}),
        ("boy chasing dog", {}),
    ],
)
def test_query_finds_its_match(index, query, expected):
    hits = index.search(query)
    assert {Path(hit.image).name: ", ".join(hit.statements) for hit in hits} == expected
    assert not hits.report.unknown_words


def test_report_lists_substituted_unknown_and_ignored_words(index):
    [hit] = hits = index.search("people surfing")
    assert hits.report.substitutions == {"person": ["man"], "surfing": ["surfing on"]}
    assert (hit.graph.labels, hit.object_indices) == (("man", "wave"), (0,))
    [hit] = hits = index.search("wooden helmet or cap")
    assert (hit.score, hits.report.unknown_words) == (0.9, ("wooden",))
    assert hits.report.ignored_words == ("or cap",)
    assert index.search(" and ".join(["a dog"] * 12)).report.ignored_words == ("dog", "dog")


def test_exact_word_is_not_widened_to_a_near_synonym(index, tmp_path, make_graph):
    graphs = [
        make_graph(x, f"girl wear {x} {score}") for x, score in (("hat", 0.9), ("helmet", 0.4))
    ]
    write_graphs(tmp_path / "hats.jsonl", graphs)
    index.update(tmp_path / "hats.jsonl")
    hits = index.search("girl wearing helmet")
    assert ([hit.score for hit in hits], hits.report.substitutions) == ([0.4], {})
