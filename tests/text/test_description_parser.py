import random
import re
from pathlib import Path

import pytest

from relscene.errors import UsageError
from relscene.structures.description import Constraint, Description, Entity
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary
from relscene.text.description_parser import format_description, parse_description
from relscene.text.inflection import find_verb
from relscene.text.lexicon import load_lexicon
from relscene.text.query_parser import MAX_LENGTH, Triplet, parse_pattern

VOCABULARY = Vocabulary(
    "person,horse,table,hat,cup,dog,sofa,car,street,tv,watch,trees,no parking sign".split(","),
    "on,ride,wear,sit on,next to,watch,park next,drive on,taller than,in the front of".split(","),
)


def parse_table(text):
    return [tuple(cell.strip() for cell in line.split("|")) for line in text.strip().splitlines()]


NOUN_PHRASES = """
    the dog | dog
    Birthday cakes | birthday cake
    glasses | glasses
    painting | painting
    night | night
    tennis player | tennis player
    sleeping cat | cat (sleeping)
    running shoes | running shoe
    a black and white kitten | kitten (black, white)
    snow covered roofs | roof (snow-covered)
    something red | ? (red)
    the largest box | box (largest)
    a big wooden crate | crate (large, wooden)
    the man on the left | man (on the left)
    rightmost sheep | sheep (on the right)
    the woman in a blue coat on the right | woman (on the right) wearing coat (blue)
    the cup to the left of the laptop | cup left of laptop
    two dogs | 2+ dog
    more than two buses | 3+ bus
    a flock of geese | 2+ goose
    a slice of pizza | pizza
    show me photos of 12 knives | 12+ knife
    dog, cat, bird | dog, cat, bird
"""
RELATIONS = """
    woman in a red dress | woman wearing dress (red)
    man in black | man wearing clothing (black)
    man in orange juggling plates | man wearing clothing (orange), man juggling plate
    a nun in a wheelchair | nun in wheelchair
    the guy with the beard | guy has beard
    the girl's green scarf | girl wearing scarf (green)
    a jar of olives on a shelf | jar with olive, jar on shelf
    people surfing | person surfing
    kids playing soccer | kid playing soccer
    the chef carried two trays | chef carrying 2+ tray
    the goat has eaten a hat | goat eating hat
    a chef waves | chef waving
    a tram crossing bridges | tram crossing bridge
    boy chased by a dog | dog chasing boy
    the kite is being flown by a monk | monk flying kite
    a monk walked by a tractor | monk walking by tractor
    a van parked by a barn | van parked by barn
    the horse that the nurse is riding | nurse riding horse
    a clown next to a goat that is eating hay | clown next to goat, goat eating hay
    a clown riding a camel wearing a wig | clown riding camel, clown wearing wig
    a clown and a nurse sit on a log | clown sitting on log, nurse sitting on log
    a chef in an apron and boots sweeps | chef wearing apron, chef wearing boot, chef sweeping
    a red van and a blue van | van.1 (red), van.2 (blue)
    a stool with a parrot on it | stool with parrot, parrot on stool
    near a barn, a nurse reads | nurse near barn, nurse reading
    a goat with its mouth open | goat has mouth (open)
    a desk with a lamp and a cat sitting on it | desk with lamp, cat sitting on desk
    a zorb blicks a wug | zorb blicking wug
    the guy rode a bicycle | guy riding bicycle
"""
NEGATIONS = """
    worker without a helmet | worker not wearing helmet
    the man isn't wearing a hat | man not wearing hat
    man with no shirt | man not wearing shirt
    man without a hat or a scarf | man not wearing hat, man not wearing scarf
    a man cycling without a helmet | man cycling, man not wearing helmet
    a man who is not smiling | man not smiling
    a car that is not red | car (not red)
    no people | no person
    photos without people | no person
    a street with no cars | street, no car
    neither cats nor dogs | no cat, no dog
"""
QUESTIONS = """
    what is the woman holding? | woman holding ?
    what does the boy hold | boy holding ?
    what is the man sitting on? | man sitting on ?
    what is the man doing? | man ? ?
    What's on the table ? | ? on table
    who is riding the horse? | ? riding horse
    who is the man on the left? | man (on the left)
    where is the dog? | dog
    is there a cat? | cat
    is the man smiling? | man smiling
    which car is red? | car (red)
"""


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        row
        for table in (NOUN_PHRASES, RELATIONS, NEGATIONS, QUESTIONS)
        for row in parse_table(table)
    ],
)
def test_parses_text(query, expected):
    description = parse_description(query)
    assert (format_description(description), description.ignored_words) == (expected, ())


@pytest.mark.parametrize(
    ("query", "expected", "ignored_text"),
    parse_table("""
        dog or cat | dog | or cat
        red or blue car | car (red) | or blue
        man sitting or standing | man sitting | or standing
        black man | man | black
        the woman is white | woman | white
        an asian girl | girl | asian
        light blue car | car (blue) | light
        the second sheep | sheep | second
        a goat leaping in the air | goat leaping | in air
        a goat trying to climb a ladder | goat climbing ladder | trying
        two goats chasing each other | 2+ goat chasing | each other
        what color is the car? | car | what color
    """),
)
def test_reports_ignored_words(query, expected, ignored_text):
    description = parse_description(query)
    assert (format_description(description), description.ignored_words) == (
        expected,
        (ignored_text,),
    )


@pytest.mark.parametrize(
    ("query", "entities", "constraints"),
    [
        ("boy chased by a dog", [Entity("boy"), Entity("dog")], [Constraint(1, "chasing", 0)]),
        ("what is he holding?", [Entity(None), Entity("person")], [Constraint(1, "holding", 0)]),
        ("the dog's tail", [Entity("tail"), Entity("dog")], [Constraint(1, "has", 0)]),
        ("people surfing", [Entity("person")], [Constraint(0, "surfing", None)]),
        ("人 骑 马", [Entity("人"), Entity("马")], [Constraint(0, "骑", 1)]),
        (
            "man wearing no hat",
            [Entity("man"), Entity("hat")],
            [Constraint(0, "wearing", 1, is_negated=True)],
        ),
    ],
)
def test_first_entity_is_the_referent(query, entities, constraints):
    assert parse_description(query) == Description(query, tuple(entities), tuple(constraints))


@pytest.mark.parametrize(
    "query",
    [
        "? on table",
        "person riding ?",
        "person next to?",
        "person ? horse",
        "dog ? ?",
        "person watch tv",
        "person wearing watch",
        "car drive on street",
        "car park next trees",
        "person taller than no parking sign",
        "<person, sit_on, sofa>",
        '  "PERSON\tRIDE horse"\r\n',
        "person riding horse, person wearing hat",
        "people riding horses and a person.1 wearing a hat",
        "person riding horse, wearing hat",
        "person.1 riding horse, person.2 riding horse",
        "person next to person, person wearing hat",
        "person.1 riding horse.1  0.82\nperson.1 wearing hat.1  0.50\n",
        "? on table, ? on table",
        "?.1 on table, ?.1 next to cup",
        "dog on sofa, cup on table, dog next to table",
        "dog on sofa and cup on table",
        "dog next to cup, hat, and watch",
        ("people", "riding", "a horse"),
        ("car", "in the front of", "trees"),
        (None, "on", "table"),
        Triplet("person", None, "hat"),
        [("dog", "on", "sofa"), ("edge", "on", "table")],
        ["person riding horse", ("person", "wear", "hat")],
        ["dog on sofa", "cup on table", "person watching tv"],
    ],
)
def test_triplet_forms_match_the_pattern_parser(query):
    pattern, description = parse_pattern(query, VOCABULARY), parse_description(query, VOCABULARY)
    assert description.entities == tuple(map(Entity, pattern.nodes))
    assert [
        (subject, predicate and find_verb(predicate, VOCABULARY), target)
        for subject, predicate, target, _ in description.constraints
    ] == [
        (subject, predicate and VOCABULARY.find_predicate(predicate), target)
        for subject, predicate, target in pattern.edges
    ]


def test_two_wearers_have_separate_garments():
    description = parse_description("person.1 wearing hat, person.2 wearing hat")
    assert format_description(description) == "person.1 wearing hat.1, person.2 wearing hat.2"


def test_parses_printed_graph():
    graph = SceneGraph(
        ["man", "horse", "hat", "dog"],
        [[0, 0, 9, 9]] * 4,
        [(0, 1), (0, 2)],
        ["ride", "wear"],
        relation_scores=[0.9, 0.5],
        attributes=[["young", "smiling"], ["brown"], [], ["lying down"]],
    )
    assert format_description(parse_description(str(graph))) == (
        "man (young, smiling) riding horse (brown), man wearing hat, dog (lying down)"
    )


def test_every_built_in_name_is_one_entity():
    objects = load_lexicon().objects
    for name in objects.entries:
        entities = parse_description(name).entities
        assert [objects.find_name(entity.name) for entity in entities] == [name]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("", "is empty"),
        (" ,.", "is empty"),
        ([], "cannot read"),
        (None, "cannot read None"),
        (b"dog", "cannot read"),
        (("person", 3, "horse"), "cannot read 3"),
        (("person", "", "horse"), "non-empty"),
        ([("person", "ride")], "subject, predicate, object"),
        ("x" * (MAX_LENGTH + 1), "limit is 500"),
        (["dog on sofa"] * 50, "limit is 500"),
    ],
)
def test_error_names_the_cause(query, cause):
    with pytest.raises(UsageError, match=cause):
        parse_description(query)


def test_random_text_yields_valid_indices():
    tables = NOUN_PHRASES + RELATIONS + NEGATIONS + QUESTIONS
    words = [*tables.replace("|", "").split(), *"? * , . or whose it dog.1 ?.2 é 0 's".split() * 9]
    generator = random.Random(0)
    for _ in range(1500):
        tokens = [*generator.choices(words, k=generator.randint(0, 12)), "dog"]
        generator.shuffle(tokens)
        text = " ".join(tokens)
        description = parse_description(text, generator.choice([None, VOCABULARY]))
        indices = range(len(description.entities))
        assert format_description(description), text
        for subject, _, target, _ in description.constraints:
            assert subject in indices and target in (None, *indices) and subject != target, text


def test_documented_examples_are_read_as_stated():
    text = (Path(__file__).parents[2] / "docs" / "queries.md").read_text("utf-8")
    rows = [re.findall(r"`(.+?)`", line) for line in text.splitlines() if line.startswith("|")]
    examples = list(filter(None, rows))
    assert len(examples) > 20
    for query, expected, *ignored_words in examples:
        description = parse_description(query)
        assert format_description(description) == expected
        assert list(description.ignored_words) == ignored_words
