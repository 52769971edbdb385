"""The English word classes that the description parser needs besides the lexicon's names."""

from relscene.structures.description import Position, Size
from relscene.text.inflection import PREPOSITIONS, split_words
from relscene.text.query_parser import WILDCARDS

COUNTS = {
    word: count
    for count, word in enumerate(
        "one two three four five six seven eight nine ten eleven twelve".split(), start=1
    )
} | {"both": 2, "several": 2, "many": 2, "multiple": 2, "few": 2, "numerous": 2, "twenty": 20}
POSSESSIVE_DETERMINERS = split_words("his her its their my our your")
INDEFINITE_DETERMINERS = split_words("a an another one")
DETERMINERS = (
    split_words("the some any this these those each every all other no various")
    | POSSESSIVE_DETERMINERS
    | INDEFINITE_DETERMINERS
)
PERSON_WILDCARDS = split_words("who whom someone somebody anyone anybody everyone")
OBJECT_WILDCARDS = WILDCARDS - PERSON_WILDCARDS | {"everything", "which"}
PRONOUNS = split_words(
    "he she they it him her them we us i me you himself herself itself themselves"
)
RELATIVE_PRONOUNS = split_words("who that which")
COPULAS = split_words("is are was were am be been being")
MODALS = split_words("will would could should may might must can")
DO_FORMS = split_words("do does did")
NEGATIONS = split_words("not never")
COORDINATORS = split_words(", and but or nor plus")
SUBORDINATORS = split_words("while whilst as when where because so if then")
CONNECTORS = COORDINATORS | SUBORDINATORS | {"."}
ELLIPTICAL_PRONOUNS = split_words("another each some").union(COUNTS)
QUESTION_WORDS = split_words("what who whom which where how why when whose")

SIMPLE_PREPOSITIONS = PREPOSITIONS | split_words("without during after amid amidst like except via")
PARTICLES = split_words("up down out off away back around over along about by through past")
COMPOUND_PREPOSITIONS = {
    phrase: spellings[0]
    for spellings in (
        line.split(", ")
        for line in (
            "in front of, in the front of, infront of, in front",
            "on top of, on the top of, at the top of, ontop of",
            "left of, to the left of, on the left of, on the left side of, to left of",
            "right of, to the right of, on the right of, on the right side of, to right of",
            "next to, next too, next",
            "behind, in back of",
            "between, in between",
            "inside, inside of",
            "outside, outside of",
            "off, off of",
            "near, near to, nearby",
            "alongside, along side, along side of",
            "against, up against",
            "with, along with, together with",
            "close to",
            "adjacent to",
            "out of",
            "away from",
            "ahead of",
            "across from",
            "full of",
        )
    )
    for phrase in spellings
}

POSITIONS: dict[str, Position] = {
    "left": "left",
    "leftmost": "left",
    "right": "right",
    "rightmost": "right",
    "top": "top",
    "topmost": "top",
    "upper": "top",
    "highest": "top",
    "bottom": "bottom",
    "lower": "bottom",
    "lowest": "bottom",
    "center": "center",
    "centre": "center",
    "central": "center",
    "middle": "center",
    "foreground": "foreground",
    "front": "foreground",
    "closest": "foreground",
    "nearest": "foreground",
    "background": "background",
    "back": "background",
    "distance": "background",
    "distant": "background",
    "farthest": "background",
    "furthest": "background",
}
SIZES: dict[str, Size] = {
    **dict.fromkeys(("largest", "biggest", "larger", "bigger"), "largest"),
    **dict.fromkeys(("smallest", "smaller", "tiniest", "littlest"), "smallest"),
    **dict.fromkeys(("large", "big", "huge", "giant", "enormous"), "large"),
    **dict.fromkeys(("small", "little", "tiny"), "small"),
}

# Nouns before "of" that only quantify or frame the noun after it, with the count that they imply.
QUANTIFIER_NOUNS = dict.fromkeys(
    split_words(
        "group couple crowd herd flock team pack number row line trio family variety assortment "
        "collection dozen fleet band series gathering"
    ),
    2,
) | dict.fromkeys(
    split_words(
        "pair piece slice bunch lot set pile stack kind type sort body patch bit half view shot "
        "closeup close-up scene one some all each both most"
    ),
    1,
)
IMAGE_NOUNS = split_words("photo photograph picture image frame")
REGION_NOUNS = split_words("side edge middle end corner back front top bottom base center midst")
CONTAINER_NOUNS = split_words("field box bag basket vase bucket pool bouquet table shelf display")
# Nouns that have no box in an image.
ABSTRACT_NOUNS = split_words(
    "air midair mid-air day night time daytime nighttime evening morning afternoon dusk dawn way "
    "direction distance fun side front back middle edge end weather motion speed winter summer "
    "autumn view color colour once place background foreground unison line row"
)
# As a direct object, these complete the verb and have no box: "playing soccer".
ACTIVITY_NOUNS = split_words(
    "soccer tennis hockey rugby cricket golf polo sport game music trick stunt flip backflip "
    "handstand wheelie cartwheel yoga karate selfie nap break bath turn bite"
)
BALL_GAMES = split_words("baseball football basketball volleyball softball catch")
PERSON_NOUNS = split_words(
    "child kid toddler youth youngster mom dad son daughter brother sister wife husband officer "
    "artist singer performer guard member trainer shopper fan boarder jogger guitarist cop waiter "
    "waitress teacher monk grandmother grandfather grandma grandpa dude folk pitcher walker "
    "painter farmer employee participant competitor bystander cook blonde brunette twin"
)
ANIMAL_NOUNS = split_words("animal pet terrier retriever collie shepherd beagle labrador kitty pup")
SCENE_NOUNS = split_words("room kitchen bathroom bedroom office area landscape scene")
EXTRA_NOUNS = split_words(
    "thing object place herd view "
    "clothing gear equipment wedding evening morning spring sibling dumpling awning "
    "landing topping dressing setting outing icing lightning railing sled shed bed weed seed speed "
    "trick game race show match display dance stand drink set work walk ride turn point line block "
    "jump run stop play sign fight roll flip lift pose smile paint crossing drawing opening "
    "clearing gathering meeting parking lighting writing filling seating living dining sunset "
    "family belly jelly rally trolley lily butterfly fly assembly pass splash brush spray catch "
    "practice pitch water cover move dress look shot cut bite break rest exercise cook store pet "
    "wrap tie stack top serve stretch wash kick kiss hug dive drive swim climb hike tackle float "
    "pack load lead talk"
)

EXTRA_COLORS = split_words(
    "teal turquoise maroon navy khaki violet cream burgundy aqua magenta lavender crimson"
)
COLOR_SHADES = split_words("light dark bright pale deep neon hot lime")
# Ethnicity, religion and health are never attributed to a person.
SENSITIVE_ADJECTIVES = split_words(
    "asian african american african-american caucasian indian chinese japanese korean hispanic "
    "latino latina mexican arab arabic eastern middle-eastern oriental european native ethnic "
    "muslim islamic jewish christian hindu buddhist sikh catholic disabled handicapped blind deaf "
    "irish english spanish jamaican italian russian turkish amish pakistani thai vietnamese sick "
    "obese overweight pregnant dark-skinned light-skinned fair-skinned dark pale"
)
ADJECTIVES = split_words(
    "younger teenage middle-aged happy sad angry busy beautiful pretty cute nice new modern "
    "antique vintage fresh hot cold warm sunny rainy foggy icy dusty fuzzy hairy blurry skinny fat "
    "heavy light deep high low lush rough smooth soft hard sharp fancy plain clear bare naked "
    "topless asleep awake alone lone single same different similar public urban rural outdoor "
    "indoor professional electric electronic formal casual traditional natural wild dead frozen "
    "fake real good funny silly strange messy tidy neat medium male female adult mini miniature "
    "raw choppy massive unusual elder alpine unshaven pale neon airborne upside-down fallen double "
    "tropical horse-drawn lying-down athletic rustic murky"
)
# Comparisons that no field of an entity represents.
COMPARATIVES = split_words(
    "first second third fourth fifth last tallest shortest longest oldest youngest taller shorter "
    "longer"
)
ADVERBS = split_words(
    "very really just also almost still together there here now too quite rather only even "
    "outdoors indoors underwater downhill uphill overhead backwards backward forward sideways "
    "side-by-side face-to-face hand-in-hand back-to-back upside fast away ahead apart again home "
    "headfirst somewhere else please well far how why"
)
# Function words that can be dropped without changing what the query states.
FILLER_WORDS = split_words(
    "very really just also there here now too quite rather even please still"
)

FUNCTION_WORDS = frozenset().union(
    DETERMINERS,
    PERSON_WILDCARDS,
    OBJECT_WILDCARDS,
    PRONOUNS,
    RELATIVE_PRONOUNS,
    COPULAS,
    MODALS - {"can"},
    DO_FORMS,
    NEGATIONS,
    COORDINATORS,
    SUBORDINATORS,
    SIMPLE_PREPOSITIONS,
    split_words("has have had having 's . nearby nobody nothing either whose"),
    [""],
)
