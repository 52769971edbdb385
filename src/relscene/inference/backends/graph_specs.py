"""A ``SceneGraphModel`` as functions over named tensors, shared by PyTorch inference and export."""

import torch
from torch import Tensor

from relscene.checkpoints.format import Checkpoint
from relscene.checkpoints.metadata import SquareView, View
from relscene.inference.graphs import GRAPH_TASKS, flatten_fields, select_fields
from relscene.inference.label_space import build_text_embeddings
from relscene.models.base import Features, SceneGraphModel
from relscene.models.graph_spec import GraphSpec
from relscene.structures.predictions import InputObjects, TextEmbeddings

# Distinct lengths, so that the exporter does not take two axes for one.
_EXAMPLE_SIZE, _EXAMPLE_OBJECT_COUNT, _EXAMPLE_PAIR_COUNT = (256, 320), 11, 13


def build_graph_spec(model: SceneGraphModel, checkpoint: Checkpoint, name: str) -> GraphSpec:
    """Return the graph of a backbone, of a task or from ``model.build_graph``."""
    if backbone := checkpoint.metadata.backbones.get(name):
        return _build_backbone_spec(model, name, backbone.view)
    if name in GRAPH_TASKS:
        return _build_task_spec(model, checkpoint, name)
    spec = model.build_graph(name)
    return spec._replace(function=lambda inputs: spec.function(inputs | _select_features(inputs)))


def _build_backbone_spec(model: SceneGraphModel, name: str, view: View) -> GraphSpec:
    backbone = model.backbones[name]

    def extract_features(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        pixels = inputs["pixels"]
        # Inference never pads, so the sizes follow from the shape.
        sizes = torch.stack([pixels.new_full((), n, dtype=torch.int64) for n in pixels.shape[1:3]])
        features = backbone(pixels, sizes.expand(pixels.shape[0], 2))
        return {f"features.{name}.{key}": value for key, value in features.items()}

    size, dynamic_axes = _EXAMPLE_SIZE, {"pixels": {1: "height", 2: "width"}}
    if isinstance(view, SquareView):
        size, dynamic_axes = (view.side, view.side), {}
    pixels = torch.zeros(1, *size, 3, dtype=torch.uint8)
    return GraphSpec(backbone, extract_features, {"pixels": pixels}, dynamic_axes)


def _build_task_spec(model: SceneGraphModel, checkpoint: Checkpoint, task: str) -> GraphSpec:
    def predict(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        features, text = _select_features(inputs), TextEmbeddings(**select_fields("text", inputs))
        if task == "sgdet":
            stages = model.predict_stages(features, text)
        else:
            objects = InputObjects(**select_fields("objects", inputs))
            stages = {checkpoint.stages[-1]: model.predict_from_features(features, text, objects)}
        return {k: v for stage in stages.items() for k, v in flatten_fields(*stage).items()}

    text = build_text_embeddings(checkpoint, 0)
    inputs = {name: torch.tensor(array) for name, array in flatten_fields("text", text).items()}
    dynamic_axes = {name: {0: f"{name}.count"} for name in inputs}
    if task != "sgdet":
        objects = flatten_fields("objects", _create_example_objects(checkpoint, task))
        inputs |= objects
        dynamic_axes |= {name: {1: "object_count"} for name in objects}
        dynamic_axes["objects.pair_indices"] = {1: "pair_count"}
    return GraphSpec(model, predict, inputs, dynamic_axes, uses_features=True)


def _create_example_objects(checkpoint: Checkpoint, task: str) -> InputObjects[Tensor]:
    shape = 1, _EXAMPLE_OBJECT_COUNT
    objects = InputObjects(
        torch.tensor([0.1, 0.2, 0.7, 0.9]).repeat(*shape, 1),
        torch.ones(shape),
        torch.tensor([0, 1]).repeat(1, _EXAMPLE_PAIR_COUNT, 1),
    )
    if task == "predcls":
        objects = objects._replace(label_indices=torch.zeros(shape, dtype=torch.int64))
        table = checkpoint.metadata.input_table
        name = table.tensor_name if table else "names.objects_embeddings"
        if name in checkpoint.tensors:
            width = checkpoint.tensors[name].shape[1]
            objects = objects._replace(label_embeddings=torch.ones(*shape, width))
    return objects


def _select_features(inputs: dict[str, Tensor]) -> Features:
    return {k.partition(".")[2]: value for k, value in select_fields("features", inputs).items()}
