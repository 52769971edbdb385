"""A model as an ``nn.Module``: batches in, tensors out, and their conversion to graphs."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from relscene.checkpoints.format import Checkpoint
from relscene.errors import UsageError
from relscene.formats.image import ImageSource
from relscene.inference.backends import RuntimeOptions, load_backend
from relscene.inference.graphs import GRAPH_TASKS
from relscene.inference.image_reader import ImageReader, is_single_image
from relscene.inference.input_objects import LabelEmbedder, build_input_objects
from relscene.inference.label_space import LabelSpace, LabelSpaceFactory
from relscene.inference.session import remove_padding
from relscene.inference.text_encoder import load_label_encoder
from relscene.inference.triplets import list_all_pairs
from relscene.models.base import Architecture
from relscene.models.layers import use_evaluation_mode
from relscene.nn.data import Batch
from relscene.structures.graph import SceneGraph
from relscene.structures.predictions import InputObjects, Predictions
from relscene.training.collation import add_view_sizes, move_tensors, stack_records

type GraphTask = Literal["sgdet", "sgcls", "predcls"]

_TEXT_OPTIONS = RuntimeOptions("cpu", "torch")  # for the encoders of labels that the model lacks


class SceneGraphModule(nn.Module):
    """Wraps an architecture, ``network``, with its preprocessing, names and postprocessing.

    ``checkpoint`` supplies the names and their embeddings, which training does not change.
    """

    def __init__(self, network: Architecture, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.network, self._checkpoint = network, checkpoint
        self.vocabulary, self.tasks = checkpoint.vocabulary, checkpoint.metadata.tasks

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached label encoders, whose locks ``copy.deepcopy`` cannot copy."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if not name.startswith("_label_")}

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device

    def read_images(self, images: Iterable[ImageSource]) -> Batch:
        """Return a batch without targets from paths, encoded bytes, PIL images or RGB arrays."""
        if is_single_image(images):
            raise UsageError("read_images takes a list of images; put one image in a list")
        decoded = list(map(ImageReader(self._checkpoint.metadata).read_image, images))
        if not decoded:
            raise UsageError("images is empty; read_images needs at least one image")
        inputs = [add_view_sizes(image.views) for image in decoded]
        return Batch(stack_records(inputs, 0), graphs=[image.empty_graph for image in decoded])

    def forward(self, batch: Batch, task: GraphTask = "sgdet") -> Predictions[Tensor]:
        """Predict padded tensors. SGCls reads the boxes of ``batch.graphs``, and PredCls also
        their labels; both score every ordered pair.
        """
        if task not in GRAPH_TASKS or task not in self.tasks:
            raise UsageError(
                f"task {task!r} gives no graph with this model, whose tasks are "
                f"{', '.join(self.tasks)}; for refer, use relscene.load on its checkpoint"
            )
        if not batch.inputs:
            raise UsageError("batch has no images, because its stage sets use_images = false")
        objects = None
        if task != "sgdet":
            graphs = _require_graphs(batch)
            objects = stack_records([self._encode_objects(graph, task) for graph in graphs], 0)
        text = tree_map(torch.tensor, self._label_space.text)
        inputs = move_tensors((batch.inputs, text, objects), self.device)
        predictions: Predictions[Tensor] = self.network(*inputs)
        return predictions

    def build_graphs(
        self, predictions: Predictions[Tensor], batch: Batch, task: GraphTask = "sgdet"
    ) -> list[SceneGraph]:
        """Convert the result of ``forward`` to ranked graphs, as ``Model.rank`` returns them."""
        arrays = tree_map_only(Tensor, lambda x: x.numpy(force=True), predictions)
        label_space, graphs = self._label_space, []
        for index, truth in enumerate(_require_graphs(batch)):
            object_count = None if task == "sgdet" else len(truth.labels)
            rows = tree_map_only(np.ndarray, itemgetter(index), arrays)
            rows = label_space.map_predictions(remove_padding(rows, object_count))
            graph = SceneGraph(image=truth.image, width=truth.width, height=truth.height)
            graph = label_space.postprocessor.build_object_graph(graph, rows)
            if task != "sgdet":
                graph = graph.replace(boxes=truth.boxes)
            if task == "predcls":
                graph = graph.replace(labels=truth.labels, object_scores=[1] * len(truth.labels))
            graphs.append(label_space.postprocessor.build_ranked_graph(graph, rows))
        return graphs

    @torch.no_grad()
    def predict_graphs(self, batch: Batch, task: GraphTask = "sgdet") -> list[SceneGraph]:
        """Apply ``forward`` and ``build_graphs`` in evaluation mode, and restore the mode."""
        with use_evaluation_mode(self):
            return self.build_graphs(self(batch, task), batch, task)

    def _encode_objects(self, graph: SceneGraph, task: GraphTask) -> InputObjects[Any]:
        count = len(graph.labels)
        objects = build_input_objects(
            graph.replace(object_scores=[1] * count), list_all_pairs(count)
        )
        if task == "sgcls":
            return objects
        # An image without objects gets one label, which becomes padding.
        labels: Sequence[str] = graph.labels or self.vocabulary.objects[:1]
        return self._label_embedder.add_labels(objects, labels)

    @cached_property
    def _label_space_factory(self) -> LabelSpaceFactory:
        return LabelSpaceFactory(self._checkpoint, load_backend(_TEXT_OPTIONS))

    @property
    def _label_space(self) -> LabelSpace:
        return self._label_space_factory.get_label_space(self._label_space_factory.default_names)

    @cached_property
    def _label_embedder(self) -> LabelEmbedder:
        get_encoder = partial(load_label_encoder, _TEXT_OPTIONS)
        return LabelEmbedder(self._checkpoint, get_encoder, self._label_space_factory.table_builder)


def _require_graphs(batch: Batch) -> Sequence[SceneGraph]:
    if not batch.graphs:
        raise UsageError(
            "batch.graphs is empty, because training samples are augmented; "
            "use a batch from create_dataset(data) or read_images"
        )
    return batch.graphs
