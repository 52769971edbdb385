"""Small graphs with known metrics, and Hypothesis strategies for random graphs."""

from hypothesis import strategies as st

from relscene.evaluation import evaluate
from relscene.structures.graph import SceneGraph

# Four disjoint boxes. Pixels are counted inclusively, so each is 100 by 100.
A, B, C, D = ([x, 10, x + 99, 109] for x in (0, 200, 400, 600))
OBJECTS = [("person", A), ("horse", B), ("hat", C), ("dog", D)]
RIDE, WEAR, NEAR = (0, "ride", 1), (0, "wear", 2), (3, "near", 1)


def make_truth(*relations, objects=OBJECTS, image="a.jpg", **fields):
    """Build a graph from (subject, predicate, object) relations and (label, box) objects."""
    return SceneGraph(
        [label for label, _ in objects],
        [box for _, box in objects],
        [(subject, target) for subject, _, target in relations],
        [predicate for _, predicate, _ in relations],
        image=image,
        **fields,
    )


def make_prediction(*relations, objects=OBJECTS, **fields):
    """Like ``make_truth``, with scores that descend in input order."""
    scores = {
        "object_scores": [1 / (2 + index) for index in range(len(objects))],
        "relation_scores": [1 / (2 + index) for index in range(len(relations))],
    }
    return make_truth(*relations, objects=objects, **scores | fields)


def shift_box(box, offset):
    return [box[0] + offset, box[1], box[2] + offset, box[3]]


def run_evaluation(true, predicted, **options):
    """Evaluate a graph or a list of graphs, without intervals by default."""
    arguments = (
        [argument] if isinstance(argument, SceneGraph) else argument
        for argument in (true, predicted)
    )
    return evaluate(*arguments, **{"resamples": 0} | options)


def compute_metrics(true, predicted, **options):
    return run_evaluation(true, predicted, **options).metrics


@st.composite
def _generate_graphs(draw, image, *, scored):
    # Few names and overlapping boxes make matches, ties and competing predictions frequent.
    box = st.sampled_from(
        [A, shift_box(A, 10), shift_box(A, 30), shift_box(A, 50), [0, 10, 49, 109], B]
    )
    objects = draw(st.lists(st.tuples(st.sampled_from("xy"), box), min_size=1, max_size=4))
    node = st.integers(0, len(objects) - 1)
    relation = st.tuples(node, st.sampled_from("pqr"), node)
    relations = draw(st.lists(relation, min_size=1, max_size=12 if scored else 5))
    if not scored:
        return make_truth(*relations, objects=objects, image=image)
    score = st.sampled_from([0.0, 0.1, 0.3, 0.5, 0.7, 0.9])
    return make_truth(
        *relations,
        objects=objects,
        image=image,
        object_scores=[draw(score) for _ in objects],
        relation_scores=[draw(score) for _ in relations],
    )


@st.composite
def generate_datasets(draw):
    """Generate true graphs, and a prediction for each."""
    images = [f"{index}.jpg" for index in range(draw(st.integers(1, 4)))]
    true = [draw(_generate_graphs(image, scored=False)) for image in images]
    predicted = [draw(_generate_graphs(image, scored=True)) for image in images]
    for index, graph in enumerate(true):
        if draw(st.booleans()):  # the true objects make matches far more likely
            predicted[index] = predicted[index].replace(
                labels=graph.labels,
                boxes=graph.boxes,
                object_scores=[0.5] * len(graph.labels),
                pairs=predicted[index].pairs % len(graph.labels),
            )
    return true, predicted
