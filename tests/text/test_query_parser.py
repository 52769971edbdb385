import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene.errors import UsageError
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary, get_predicate_phrase
from relscene.text.query_parser import MAX_LENGTH, Edge, Triplet, parse_pattern, parse_triplet

VOCABULARY = Vocabulary(
    "person,horse,table,hat,bench,traffic light,street,bike,glasses,knife,bus,watch,tv,dog,car,"
    "building,cup,skis,tree,trees,hot dog,can,face,sofa".split(","),
    "on,ride,wear,sit on,next to,in the front of,has,watch,hold,park next,lying on,carry,look,"
    "on the left of,stand on,eat,in,face,taller than".split(","),
)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("a man riding a horse", "man/ride/horse"),
        ("? on table", "?/on/table"),
        ("person riding ?", "person/ride/?"),
        ("person next to?", "person/next to/?"),
        ("person ? horse", "person/?/horse"),
        ("dog ? ?", "dog/?/?"),
        ("Person is wearing a hat.", "person/wear/hat"),
        ("people sitting on the bench", "person/sit on/bench"),
        ("what is on the table?", "?/on/table"),
        ("What's on the table ?", "?/on/table"),
        ("what is the man sitting on?", "man/sit on/?"),
        ("who is riding the horse", "?/ride/horse"),
        ("is there a dog on the couch?", "dog/on/sofa"),
        ("traffic lights next to street", "traffic light/next to/street"),
        ("two buses parked next to the buildings", "bus/park next/building"),
        ("the person who carries knives", "person/carry/knife"),
        ("person rode bicycles", "person/ride/bike"),
        ("dog lies on sofa", "dog/lying on/sofa"),
        ("person having glasses", "person/has/glasses"),
        ("person watches tv", "person/watch/tv"),
        ("person wearing watch", "person/wear/watch"),
        ("trees to the left of a tree", "trees/on the left of/tree"),
        ("car in front of the big building", "car/in the front of/big building"),
        ("young man riding on brown horse", "young man/riding on/brown horse"),
        ("man standing in front of a bus", "man/standing in front of/bus"),
        ("old man chases small dog", "old man/chases/small dog"),
        ("girl petting a horse", "girl/petting/horse"),
        ("man jumping over a fence", "man/jumping over/fence"),
        ("a cup of coffee on the table", "cup of coffee/on/table"),
        ("black and white dog on sofa", "black and white dog/on/sofa"),
        ("dog on black and white sofa", "dog/on/black and white sofa"),
        ("dinosaur eating hot dogs", "dinosaur/eat/hot dog"),
        ("person.1 riding horse.2  0.82", "person/ride/horse"),
        ("<person, sit_on, bench>", "person/sit on/bench"),
        ('  "PERSON\tRIDE horse"\r\n', "person/ride/horse"),
        ("人 骑 马", "人/骑/马"),
        (("people", "riding", "a horse"), "person/ride/horse"),
        (["?", "atop", "Coffee Table"], "?/atop/coffee table"),
        ((None, "on", "table"), "?/on/table"),
        (Triplet("person", None, "hat"), "person/?/hat"),
    ],
)
def test_parses_natural_language(query, expected):
    parts = [None if part == "?" else part for part in expected.split("/")]
    assert parse_triplet(query, VOCABULARY) == Triplet(*parts)


@given(*map(st.sampled_from, (VOCABULARY.objects, VOCABULARY.predicates, VOCABULARY.objects)))
def test_formatted_triplet_round_trips(subject, predicate, target):
    triplet = Triplet(subject, predicate, target)
    assert parse_triplet(str(triplet), VOCABULARY) == triplet
    assert (
        parse_triplet(f"the {subject} is {get_predicate_phrase(predicate)} a {target}", VOCABULARY)
        == triplet
    )


def test_uses_vocabulary_spelling():
    names = Vocabulary(["Man", "bicycle"], ["riding", "on a", "on", "parked on"])
    assert parse_triplet("men ride bikes", names) == ("Man", "riding", "bicycle")
    assert parse_triplet("man on a bike", names).predicate == "on"
    signs = Vocabulary(["pole", "no parking sign"], ["on", "without"])
    assert parse_triplet("pole without no parking sign", signs)[1:] == ("without", signs.objects[1])
    assert parse_triplet("man parks on a bike", names).predicate == "parked on"


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        *((text, "cannot read") for text in ("", " ,", "dog", "person horse", "a man riding")),
        ("person sitting on", "cannot read"),
        ("person riding horse wearing hat", "cannot read"),
        (("person", "ride"), "cannot read"),
        (("person", "", "horse"), "cannot read"),
        (("person", 3, "horse"), "cannot read"),
        (None, "cannot read"),
        (b"dog on sofa", "cannot read"),
        ("dog and person on sofa", "cannot read"),
        ("person not wearing hat", 'cannot use "not"'),
        ("person isn't wearing a hat", "cannot use .isn't"),
        ("person wearing no hat", 'cannot use "no"'),
        (("person", "without", "hat"), 'cannot use "without"'),
        ("dog on sofa or bench", 'cannot use "or"'),
        ("? ? ?", "must name"),
        ("dog.1 on dog.1", "itself"),
        ("dog on sofa, cup on table", "expected one triplet"),
        ("x" * (MAX_LENGTH + 1), "limit is 500"),
        ("dog " * 30, "limit is 24"),
        ("dog on sofa," * 6, "limit is 5"),
    ],
)
def test_error_names_the_cause(query, cause):
    with pytest.raises(UsageError, match=cause):
        parse_triplet(query, VOCABULARY)


@given(st.lists(st.sampled_from([*"?,.*&", "a", "is", "and", "on", "dog", "dog.2", "what", "é"])))
def test_arbitrary_text_parses_or_raises_usage_error(words):
    try:
        pattern = parse_pattern(" ".join(words), VOCABULARY)
    except UsageError:
        return
    assert pattern.edges
    assert all(edge.subject != edge.object for edge in pattern.edges)


@pytest.mark.parametrize(
    "query",
    [
        "person riding horse, person wearing hat",
        "people riding horses and a person.1 wearing a hat",
        "a person riding a horse and wearing a hat",
        "person riding horse, wearing hat",
        "person.1 riding horse.1  0.82\nperson.1 wearing hat.1  0.50\n",
        ["person riding horse", ("person", "wear", "hat")],
    ],
)
def test_equal_names_denote_one_node(query):
    pattern = parse_pattern(query, VOCABULARY)
    assert pattern.nodes == ("person", "horse", "hat")
    assert pattern.edges == (Edge(0, "ride", 1), Edge(0, "wear", 2))


@pytest.mark.parametrize(
    ("query", "pairs"),
    [
        ("person.1 riding horse, person.2 riding horse", [(0, 1), (2, 1)]),
        ("person next to person, person wearing hat", [(0, 1), (0, 2)]),
        ("person wearing a hat and dark glasses", [(0, 1), (0, 2)]),
        ("person holding cup, knife, and can", [(0, 1), (0, 2), (0, 3)]),
        ("? on table, ? on table", [(0, 1), (2, 1)]),
        ("?.1 on table, ?.1 next to cup", [(0, 1), (0, 2)]),
        ("dog on sofa, cup on table, dog next to table", [(0, 1), (2, 3), (0, 3)]),
    ],
)
def test_numbers_distinguish_nodes(query, pairs):
    assert [(s, o) for s, _, o in parse_pattern(query, VOCABULARY).edges] == pairs


def test_printed_graph_with_attributes_is_a_valid_query():
    graph = SceneGraph(
        ["person", "horse", "hat"],
        [[0, 0, 9, 9]] * 3,
        [(0, 1), (0, 2)],
        ["ride", "wear"],
        relation_scores=[0.9, 0.5],
        attributes=[["young", "smiling"], ["brown"], []],
    )
    pattern = parse_pattern(str(graph), VOCABULARY)
    assert pattern.nodes == ("young smiling person", "brown horse", "hat")
