"""Maps the built-in names onto the closed-vocabulary models' names: VRD's, and COCO's classes."""

from functools import cache

import numpy as np

from relscene import SceneGraph
from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.text.lexicon import get_verb, load_lexicon

VOCABULARY = read_checkpoint(find_checkpoint("easg-dense")).vocabulary
OBJECTS = load_lexicon().objects
# For a verb phrase that VRD lacks, such as "standing in".
PREDICATES_BY_VERB = {
    "chasing": "follow",
    "driving": "drive",
    "eating": "eat",
    "holding": "hold",
    "leaning": "lean on",
    "looking": "look",
    "lying": "lying on",
    "playing": "play with",
    "riding": "ride",
    "sitting": "sit on",
    "skateboarding": "skate on",
    "skating": "skate on",
    "sleeping": "sleep on",
    "standing": "stand on",
    "talking": "talk",
    "walking": "walk",
}
# "standing on" would be false of "standing near", so such phrases map to VRD's "next to" forms.
PROXIMITY_PREDICATES = {"sitting": "sit next to", "standing": "stand next to"}
SUPPORT_PREPOSITIONS = ("on", "in", "atop")


@cache
def map_label(label: str) -> str:
    """Return the class of ``label`` or of its family, or else ``label``."""
    entry = OBJECTS.entries.get(OBJECTS.find_name(label) or "")
    for name in (label, *((entry.name, entry.family) if entry else ())):
        if (index := VOCABULARY.find_object(name)) is not None:
            return VOCABULARY.objects[index]
    return label


@cache
def map_predicate(predicate: str) -> str:
    """Return VRD's predicate for ``predicate``, or else ``predicate``."""
    if (index := VOCABULARY.find_predicate(predicate)) is not None:
        return VOCABULARY.predicates[index]
    verb = get_verb(predicate)
    if verb in PROXIMITY_PREDICATES and predicate.split()[-1] not in SUPPORT_PREPOSITIONS:
        return PROXIMITY_PREDICATES[verb]
    return PREDICATES_BY_VERB.get(verb, predicate)


def map_graph(graph: SceneGraph) -> SceneGraph:
    """Rename the labels and predicates that have a counterpart."""
    return graph.replace(
        labels=map(map_label, graph.labels), predicates=map(map_predicate, graph.predicates)
    )


def keep_known_relations(graph: SceneGraph) -> SceneGraph:
    """Drop the relations with a name that the closed vocabulary lacks."""
    is_known = [
        predicate in VOCABULARY.predicates
        and {graph.labels[subject], graph.labels[target]} <= set(VOCABULARY.objects)
        for subject, predicate, target, _ in graph.relations
    ]
    return graph.keep_relations(np.array(is_known, bool))
