"""Check that RRM or SGTR, with learned queries over DETR, can overfit eight real images.

    python benchmarks/overfit.py DATA {rrm,sgtr} [--steps 500]

The trunk is frozen and the decoder small, so that a run takes minutes. The score comes from the
default runtime, and is printed beside the upper bound for one predicate per pair.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import relscene
from relscene.datasets import open_dataset
from relscene.evaluation import evaluate

IMAGE_COUNT = 8
SIZES = {"width": 96, "heads": 4, "feed_forward": 192, "dropout": 0}
DECODERS = {
    "rrm": {"predicate_queries": 32, "triplet_queries": 32, "rough_layers": 1, "refine_layers": 2},
    "sgtr": {"queries": 32, "encoder_layers": 1, "layers": 2, "assembled": 1},
}
RECIPE = """
sources = [{ path = "truth.jsonl" }]
freeze_trunk = true
view_count = 1
model = { kind = "one-stage", trunk = { short_side = 384, long_side = 640 } }
triplets = { batch_size = 8, learning_rate = 3e-3, max_grad_norm = 1 }
"""


def build_oracle_graph(truth):
    """Return ``truth`` with merged nodes and only the most frequent predicate of each pair."""
    graph = truth.merge_duplicates()
    counts, predicates = Counter(r[:3] for r in graph.relations if r.subject != r.object), {}
    for (subject_index, predicate, object_index), _ in counts.most_common():
        predicates.setdefault((subject_index, object_index), predicate)
    return graph.replace(pairs=list(predicates), predicates=predicates.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("kind", choices=DECODERS)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    data, kind, threads = arguments.data, arguments.kind, arguments.threads
    vrd = open_dataset(data / "vrd", split="test", only=data / "vrd/photos_train.txt")
    truth = [g.replace(image=str(vrd.photo(g).absolute())) for g in vrd.graphs if len(g.labels) > 2]
    truth = truth[:IMAGE_COUNT]
    decoder = {"kind": kind, **SIZES, **DECODERS[kind]}
    settings = {"model.decoder": decoder, "triplets.steps": arguments.steps}
    with tempfile.TemporaryDirectory() as directory:
        relscene.write_graphs(Path(directory, "truth.jsonl"), truth)
        (recipe_path := Path(directory, "recipe.toml")).write_text(RECIPE)
        relscene.train(out=directory, recipe=recipe_path, settings=settings, threads=threads)
        model = relscene.load(directory, threads=threads)
    recall, upper_bound = (
        evaluate(truth, graphs, protocol="vrd", merge_duplicates=True, resamples=0).metrics["R@50"]
        for graphs in ([model.rank(graph.image) for graph in truth], map(build_oracle_graph, truth))
    )
    print(f"{kind} ({model.runtime}): R@50 {recall:.1f}, with an upper bound of {upper_bound:.1f}")


if __name__ == "__main__":
    main()
