"""Write the targets that the fast model is distilled from.

    python scripts/label_with_teacher.py TEACHER OUTPUT_DIRECTORY GRAPH_FILE ...

Each graph gets, as model-labeled objects, the detections of TEACHER that it lacks.
OUTPUT_DIRECTORY/outputs/ gets TEACHER's embeddings and logits for the graph's boxes and their most
related pairs. Graph files that exist in OUTPUT_DIRECTORY are kept, and held-out ones are skipped.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cached_features import iterate_feature_batches
from label_objects import add_objects
from labeling import label_files
from safetensors.torch import save_file
from torch import Tensor

from relscene import SceneGraph
from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.filesystem import hash_file
from relscene.inference.postprocessing import get_box_scale
from relscene.models.base import Features
from relscene.models.open_vocabulary.distillation import get_teacher_path
from relscene.models.open_vocabulary.heads import Regions
from relscene.models.open_vocabulary.model import OpenVocabularyModel
from relscene.models.registry import load_model
from relscene.structures.name_table import unpack_name_table

CANDIDATE_COUNT, CANDIDATE_PAIR_COUNT, PAIR_COUNT = 16, 48, 16


class Teacher:
    def __init__(self, name: str) -> None:
        self.model: OpenVocabularyModel = load_model(read_checkpoint(find_checkpoint(name)))
        text = self.model.build_text_embeddings(None)
        self.objects, self.attributes, self.predicates = map(unpack_name_table, text[:3])

    def label_image(
        self, graph: SceneGraph, features: Features, *, is_coco: bool
    ) -> tuple[SceneGraph, dict[str, Tensor]]:
        """Return the graph with the teacher's objects, and the outputs for all of its boxes."""
        model, names = self.model, self.model.config.names.objects
        scale = torch.tensor(get_box_scale(graph), dtype=torch.float32)
        given_boxes = torch.tensor(graph.boxes, dtype=torch.float32)[None] / scale
        found = model.detect_views(features, given_boxes)
        selected = model.select_regions(found, torch.zeros(()))
        boxes, states, presence, _ = (item[:, :CANDIDATE_COUNT] for item in selected)
        regions = model.region_head(
            found.outputs,
            torch.cat([given_boxes, boxes], dim=1),
            torch.cat([found.extra_states, states], dim=1),
            model.siglip_projection,
        )
        name_logits = model.region_head.score_names(regions, self.objects)[0]
        confidence, rows = name_logits[:, : len(names)].softmax(-1).max(-1)
        given_count = len(graph.labels)
        candidates = SceneGraph(
            [names[row] for row in rows[given_count:]],
            (boxes[0] * scale).double().numpy().round(1),
            object_scores=(presence[0] * confidence[given_count:].sqrt()).numpy(),
        )
        labeled = add_objects(graph, candidates.objects, is_coco=is_coco)
        added_boxes = labeled.boxes[given_count:, None]
        added = np.abs(added_boxes - candidates.boxes).sum(-1).argmin(-1) + given_count
        # An image without objects keeps one candidate, so that no tensor is empty.
        indices = torch.tensor([*range(given_count), *added] or [0])
        regions, rows = regions.select(indices[None]), rows[indices]
        attribute_logits = model.region_head.score_attributes(
            found.outputs, regions, self.attributes
        )
        scores = torch.tensor([*labeled.object_scores] or [0], dtype=torch.float32)
        outputs = {
            "embeddings": regions.embeddings[0],
            "name_logits": name_logits[indices],
            "attribute_logits": attribute_logits[0],
            "image_embedding": found.outputs.image_embedding[0],
            **self.score_pairs(
                regions, rows, scores, found.feature_map, found.outputs.image_embedding
            ),
        }
        outputs = {k: v.half() if v.is_floating_point() else v for k, v in outputs.items()}
        return labeled, outputs | {"boxes": regions.boxes[0]}

    def score_pairs(
        self, regions: Regions, rows: Tensor, scores: Tensor, *image: Tensor
    ) -> dict[str, Tensor]:
        """Return the logits of the pairs that are likeliest to be related."""
        head, labels = self.model.relation_head, self.objects.embeddings[rows][None]
        pairs = torch.zeros(1, 1, 2, dtype=torch.int64)
        if len(rows) > 1:
            pairs = self.model.select_pairs(regions.boxes, scores[None])[:, :CANDIDATE_PAIR_COUNT]
        hidden, logits = head.score_pairs(regions, labels, pairs, *image, self.predicates)
        relatedness = head.relatedness(hidden[0])
        priority = relatedness.sigmoid().sum(-1) * scores[pairs[0]].prod(-1)
        best = priority.argsort(descending=True)[:PAIR_COUNT]
        return {
            "pairs": pairs[0, best],
            "relatedness_logits": relatedness[best],
            "predicate_logits": logits[0, best],
        }


@torch.no_grad()
def distill_graphs(
    teacher_name: str, output_directory: Path, graphs: Sequence[SceneGraph], *, is_coco: bool
) -> Iterator[SceneGraph]:
    """Yield each graph with its model-labeled objects, after writing the teacher's outputs."""
    teacher, remaining = Teacher(teacher_name), iter(graphs)
    for batch in iterate_feature_batches([Path(graph.image) for graph in graphs], teacher_name):
        for rows in zip(*(tensor.split(1) for tensor in batch.values()), strict=True):
            features = dict(zip(batch, rows, strict=True))
            graph, outputs = teacher.label_image(next(remaining), features, is_coco=is_coco)
            save_file(outputs, get_teacher_path(output_directory, hash_file(Path(graph.image))))
            yield graph


if __name__ == "__main__":
    teacher_name, output_directory = sys.argv[1], Path(sys.argv[2])
    (tensor_directory := output_directory / "outputs").mkdir(parents=True, exist_ok=True)
    paths = [path for path in map(Path, sys.argv[3:]) if not path.stem.endswith("_held_out")]
    label_files(partial(distill_graphs, teacher_name, tensor_directory), output_directory, paths)
