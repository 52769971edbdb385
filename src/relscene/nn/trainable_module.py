"""A model with the state that its losses need, for the caller's own training loop."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from relscene.checkpoints.format import write_checkpoint
from relscene.datasets import Dataset, open_dataset
from relscene.errors import UsageError
from relscene.formats.image import read_header
from relscene.models.layers import use_evaluation_mode
from relscene.models.trainable import StageConfig
from relscene.nn.data import Batch, GraphDataset
from relscene.nn.module import SceneGraphModule
from relscene.structures.graph import SceneGraph
from relscene.training.checkpoint_writer import copy_to_cpu
from relscene.training.collation import move_tensors
from relscene.training.recipe import Recipe
from relscene.training.sources import read_examples
from relscene.training.stage_runner import StageRunner

type DataSource = Dataset | str | os.PathLike[str]


class TrainableModule(SceneGraphModule):
    """Adds datasets, losses and saving. It starts in training mode, in the last of ``stages``."""

    def __init__(
        self,
        runner: StageRunner,
        recipe: Recipe,
        stages: Mapping[str, StageConfig],
        *,
        is_loaded: bool,
    ) -> None:
        super().__init__(runner.model, runner.initial_checkpoint)
        self._runner, self._recipe, self._is_loaded = runner, recipe, is_loaded
        self.stages, self.stage_name = stages, ""
        self.start_stage(list(stages)[-1])

    def start_stage(self, name: str) -> None:
        """Select a stage's losses and set ``requires_grad``. Create the datasets and the optimizer
        after it.
        """
        if name not in self.stages:
            raise UsageError(f"stage must be one of {', '.join(self.stages)}, not {name!r}")
        self.stage_name = name
        self._runner.context = replace(self._runner.context, device=self.device)
        with self._preserve_weights() if self._is_loaded else nullcontext():
            self._runner.start_stage(name, self.stages[name])
        self.train(self.training)

    def create_dataset(self, data: DataSource | None = None) -> GraphDataset:
        """Return the augmented training samples, or one evaluation sample per graph of ``data``."""
        runner, stage, recipe = self._runner, self.stages[self.stage_name], self._recipe
        if data is None:
            examples = self.network.select_examples(stage, runner.data.examples)
            graphs = []
        else:
            dataset, source = open_data(data), recipe.sources[0]
            examples = read_examples(dataset, source, 0, self.vocabulary, recipe.merge_iou)
            examples = [replace(example, is_validation=True) for example in examples]
            # A target builder may index the names that occur in the context's examples.
            runner.context = replace(runner.context, validation_examples=examples)
            graphs = [_add_image_size(graph, dataset.photo(graph)) for graph in dataset.graphs]
        with use_evaluation_mode(self):  # the feature cache runs the backbones
            return GraphDataset(runner.create_datasets(stage, [examples])[0], graphs)

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the stage's weighted loss terms, whose sum is the loss to backpropagate."""
        if batch.targets is None:
            raise UsageError("batch has no targets; use a batch from create_dataset")
        runner, device = self._runner, self.device
        if device != runner.context.device:  # the stage's tensors are not all buffers
            runner.context = replace(runner.context, device=device)
            with self._preserve_weights():
                stage = self.stages[self.stage_name]
                self.network.start_stage(runner.context, self.stage_name, stage)
        runner.text = move_tensors(runner.text, device)
        inputs, targets = move_tensors((batch.inputs, batch.targets), device)
        terms = self.network.compute_losses(inputs, runner.text, targets)
        # A batch without a usable target has no term, but ``backward`` must still work.
        return terms or {"empty": torch.zeros((), device=device, requires_grad=True)}

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write or atomically replace a file that ``relscene.load`` and ``load_module`` open."""
        with use_evaluation_mode(self):
            write_checkpoint(Path(path).expanduser(), self._runner.create_final_checkpoint())

    @contextmanager
    def _preserve_weights(self) -> Iterator[None]:
        """Undo the initialization that a ``start_stage`` hook may apply to trained layers."""
        weights = copy_to_cpu(dict(self.network.named_parameters()))
        yield
        self.network.load_state_dict(weights, strict=False)


def open_data(data: DataSource) -> Dataset:
    """Open a path with ``open_dataset``'s defaults, or return an opened data set unchanged."""
    return data if isinstance(data, Dataset) else open_dataset(Path(data).expanduser())


def _add_image_size(graph: SceneGraph, path: Path) -> SceneGraph:
    header = read_header(path)
    return graph.replace(width=header.width, height=header.height)
