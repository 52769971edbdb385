"""The training loop of one stage, for any architecture."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from relscene.datasets.selection import format_name_list
from relscene.errors import ModelError
from relscene.models.base import Architecture
from relscene.models.layers import use_evaluation_mode
from relscene.models.losses import sum_losses
from relscene.models.trainable import StageConfig
from relscene.progress import track_progress, track_silently
from relscene.structures.predictions import TextEmbeddings
from relscene.training.checkpoint_writer import (
    BackgroundWriter,
    copy_to_cpu,
    read_state,
    write_state,
)
from relscene.training.collation import Batch, collate_items
from relscene.training.dataset import SceneGraphDataset, create_data_loader
from relscene.training.distributed import DistributedContext
from relscene.training.metric_logger import MetricLogger
from relscene.training.optimization import ParameterUpdater
from relscene.training.sampler import SampleKey, Step, StepSampler

log = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = 60
# A larger model is saved proportionally less often, which bounds the bytes written per minute.
_PARAMETERS_PER_INTERVAL = 10_000_000
_MAX_SKIPPED_STEPS = 10
_MIN_LOG_ROWS, _MAX_LOG_INTERVAL = 25, 100

type Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Environment:
    """What the stages of a run share."""

    output_directory: Path
    distributed: DistributedContext
    text: TextEmbeddings[Tensor]
    use_bf16: bool
    worker_count: int | None
    # Writes the model, with these weights replaced, as the "last" or "best" checkpoint.
    write_checkpoint: Callable[[str, Weights], None]


@dataclass
class _Progress:
    step: int = 0  # completed steps
    skipped_count: int = 0  # consecutive steps that were not finite
    best_loss: float = math.inf
    epochs_since_best: int = 0
    best_weights: Weights = field(default_factory=dict)


class _StepResult(NamedTuple):
    """A step's outputs. They stay on the device until the next log row."""

    is_skipped: Tensor
    losses: list[tuple[list[SampleKey], dict[str, Tensor]]]  # per micro-batch


class _LossModule(nn.Module):
    """Exposes ``compute_losses`` as the ``forward`` that DistributedDataParallel requires."""

    def __init__(self, model: Architecture, environment: Environment) -> None:
        super().__init__()
        self.model, self._environment = model, environment
        # Held in a list, so that the smallest trainable parameter is not registered twice.
        trainable = (parameter for parameter in model.parameters() if parameter.requires_grad)
        self._dummy_parameters = [min(trainable, key=torch.numel)]

    def forward(self, batches: list[Batch], batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss to backpropagate, and each term's part of the whole batch's mean."""
        distributed, parts = self._environment.distributed, []
        with torch.autocast(distributed.device.type, torch.bfloat16, self._environment.use_bf16):
            for batch in batches:
                inputs, targets = batch.move_to(distributed.device)
                terms = self.model.compute_losses(inputs, self._environment.text, targets)
                fraction = len(targets.boxes) / batch_size
                parts.append({name: value.float() * fraction for name, value in terms.items()})
        losses = sum_losses(parts)
        total = sum(losses.values(), torch.zeros((), device=distributed.device))
        # This term is 0 for a finite loss. It gives a micro-batch without losses a backward pass,
        # and it turns any non-finite loss into a NaN gradient, which reaches every process.
        total = total + self._dummy_parameters[0].sum() * (0 * total.detach())
        return total * distributed.process_count, {name: x.detach() for name, x in losses.items()}


class Trainer:
    """Trains the parameters of ``model`` that require gradients, resuming from ``state_path``.

    Every random choice is a function of ``seed`` and the step, so no generator state is saved.
    """

    def __init__(
        self,
        model: Architecture,
        name: str,
        stage: StageConfig,
        datasets: Sequence[SceneGraphDataset],  # training and validation
        environment: Environment,
        seed: int,
        state_path: Path,
    ) -> None:
        self._model, self._name, self._stage, self._seed = model, name, stage, seed
        self._environment, self._distributed = environment, environment.distributed
        self._dataset, validation_dataset = datasets
        self._state_path, self._writer = state_path, BackgroundWriter()
        self._sampler = StepSampler(self._dataset.examples, stage, seed, self._distributed)
        self._step_count = stage.steps or stage.epochs * self._sampler.steps_per_epoch
        self._validation_count = len(validation_dataset)
        sampler = StepSampler(
            validation_dataset.examples, stage, seed, self._distributed, shuffle=False
        )
        keys = list(_flatten_steps(sampler.iterate_steps(0, sampler.steps_per_epoch)))
        self._validation_loader = self._create_loader(validation_dataset, keys)
        self._loss_module = _LossModule(model, environment)
        self._updater = ParameterUpdater(model, stage, self._step_count)
        self._progress, self._data_wait_seconds = _Progress(), 0.0
        # The tensors that this stage can change. A module in evaluation mode may still be trained.
        self._weight_names = [
            name
            for name in model.state_dict()
            if name in self._updater.parameters
            or model.get_submodule(name.rpartition(".")[0]).training
        ]

    def fit(self) -> Weights:
        """Train, and return the stage's resulting weights, which are equal in all processes."""
        if state := self._distributed.broadcast_result(lambda: read_state(self._state_path)):
            self._model.load_state_dict(state["weights"], strict=False)
            self._updater.load_state_dict(state["updater"])
            self._progress = _Progress(**state["progress"])
            log.info("%s: resuming after step %d", self._name, self._progress.step)
        del state
        with ExitStack() as stack:
            stack.enter_context(closing(self._writer))
            logger = None
            if self._distributed.is_main:
                steps = self._progress.step, self._step_count, self._sampler.steps_per_epoch
                logger = MetricLogger(self._environment.output_directory, self._name, *steps)
                stack.enter_context(closing(logger))
            with self._distributed.parallelize(self._loss_module) as module:
                self._run_steps(module, logger)
            weights = self._distributed.broadcast_result(self._copy_weights)
            self._save_checkpoint("last", weights)
        return self._progress.best_weights or weights

    def _run_steps(self, module: Any, logger: MetricLogger | None) -> None:
        progress, results, save_time = self._progress, [], time.monotonic()
        log_interval = min(max(self._step_count // _MIN_LOG_ROWS, 1), _MAX_LOG_INTERVAL)
        parameter_count = sum(map(torch.numel, self._updater.parameters.values()))
        save_interval = SAVE_INTERVAL_SECONDS * max(parameter_count / _PARAMETERS_PER_INTERVAL, 1)
        step_range = progress.step, self._step_count
        keys = _flatten_steps(self._sampler.iterate_steps(*step_range))
        batches = iter(self._create_loader(self._dataset, keys))
        track = track_progress if logger else track_silently
        steps = self._sampler.iterate_steps(*step_range)
        for step in track(steps, self._name, self._step_count - progress.step):
            results.append(self._take_step(module, step, batches))
            learning_rate = self._stage.learning_rate * self._updater.get_lr_factor(progress.step)
            progress.step += 1
            ends_epoch = progress.step % self._sampler.steps_per_epoch == 0
            ends_epoch |= progress.step == self._step_count
            if not ends_epoch and progress.step % log_interval:
                continue
            step_losses, results = self._collect_results(results), []
            validation_losses = self._validate() if ends_epoch and self._validation_count else {}
            if logger:
                losses = step_losses, validation_losses
                logger.write_row(progress.step, learning_rate, *losses, self._data_wait_seconds)
            self._data_wait_seconds = 0
            if progress.epochs_since_best == self._stage.patience:
                log.info("%s: stopped early; the validation loss has plateaued", self._name)
                break
            if time.monotonic() - save_time >= save_interval and not progress.skipped_count:
                self._save_state()
                save_time = time.monotonic()

    def _take_step(self, module: Any, step: Step, batches: Iterator[list[Batch]]) -> _StepResult:
        losses, distributed = [], self._distributed
        for index, keys in enumerate(step.micro_batches):
            start = time.monotonic()
            batch = next(batches)
            self._data_wait_seconds += time.monotonic() - start
            global_index = index * distributed.process_count + distributed.rank
            self._seed_torch(self._progress.step, global_index)
            is_deferred = distributed.process_count > 1 and index + 1 < len(step.micro_batches)
            with module.no_sync() if is_deferred else nullcontext():
                total, terms = module(batch, step.batch_size)
                total.backward()
            losses.append((keys, terms))
        return _StepResult(self._updater.apply_gradients(self._progress.step), losses)

    def _collect_results(self, results: list[_StepResult]) -> list[dict[str, float]]:
        """Return the losses of the steps that were not skipped; stop after too many that were."""
        tensors = [x for result in results for _, terms in result.losses for x in terms.values()]
        values = iter(torch.stack([r.is_skipped.float() for r in results] + tensors).tolist())
        skipped_flags = [next(values) for _ in results]
        records = [
            (index, [key.example_index for key in keys], {name: next(values) for name in terms})
            for index, result in enumerate(results)
            for keys, terms in result.losses
        ]
        steps = defaultdict(list)
        for index, example_indices, losses in self._distributed.gather(records):
            steps[index].append((example_indices, losses))
        step_losses, progress = [], self._progress
        for index, is_skipped in enumerate(skipped_flags):
            progress.skipped_count = progress.skipped_count + 1 if is_skipped else 0
            if progress.skipped_count == min(_MAX_SKIPPED_STEPS, self._step_count):
                self._save_checkpoint("last", self._copy_weights())
                raise self._describe_divergence(steps[index])
            if not is_skipped:
                step_losses.append(sum_losses(terms for _, terms in steps[index]))
        return step_losses

    def _describe_divergence(
        self, micro_batches: list[tuple[list[int], dict[str, float]]]
    ) -> ModelError:
        causes = [
            (f"{name} loss", indices)
            for indices, terms in micro_batches
            for name, value in terms.items()
            if not math.isfinite(value)
        ] or [("gradient", indices) for indices, _ in micro_batches]
        examples = (self._dataset.examples[index] for _, indices in causes for index in indices)
        images = dict.fromkeys(str(each.image_path or each.graph.image) for each in examples)
        return ModelError(
            f"Stage {self._name!r}: the {causes[0][0]} is not finite, last on "
            f"{format_name_list(images)}. The last finite weights are kept; reduce learning_rate "
            f"(currently {self._stage.learning_rate:g}) or check those images' boxes"
        )

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        """Compute the validation losses, and update the best weights and the plateau state."""
        distributed, progress, stage = self._distributed, self._progress, self._stage
        with self._use_evaluation_weights():
            self._seed_torch(-1, distributed.rank)
            terms = [
                self._loss_module(batch, self._validation_count)[1]
                for batch in self._validation_loader
            ]
        local_losses = {name: float(value) for name, value in sum_losses(terms).items()}
        losses = sum_losses(distributed.gather([local_losses]))
        if not losses:
            return losses
        progress.epochs_since_best += 1
        if (total := sum(losses.values())) < progress.best_loss:
            progress.best_loss, progress.epochs_since_best = total, 0
            weights = self._copy_weights()
            if stage.restore_best or stage.plateau or stage.patience:
                progress.best_weights = weights
            self._save_checkpoint("best", weights)
        elif stage.plateau and progress.epochs_since_best % stage.plateau == 0:
            self._updater.plateau_count += 1
        return losses

    @contextmanager
    def _use_evaluation_weights(self) -> Iterator[None]:
        """Enter evaluation mode with the EMA weights and the main process's batch norm state."""
        self._distributed.broadcast_in_place(self._updater.statistics)
        self._updater.swap_averages()
        with use_evaluation_mode(self._model):
            yield
        self._updater.swap_averages()

    def _get_weights(self) -> Weights:
        state = self._model.state_dict()
        return {name: state[name] for name in self._weight_names}

    def _copy_weights(self) -> Weights:
        return copy_to_cpu(self._get_weights() | self._updater.averages)

    def _save_checkpoint(self, name: str, weights: Weights) -> None:
        if self._distributed.is_main:
            self._writer.submit(lambda: self._environment.write_checkpoint(name, weights))

    def _save_state(self) -> None:
        if not self._distributed.is_main:
            return
        self._writer.wait()  # bounds the memory to one snapshot
        state = copy_to_cpu({"weights": self._get_weights(), "updater": self._updater.state_dict()})
        state["progress"] = dict(vars(self._progress))

        def write() -> None:
            write_state(self._state_path, state)
            weights = state["weights"] | state["updater"]["averages"]
            self._environment.write_checkpoint("last", weights)

        self._writer.submit(write)

    def _seed_torch(self, *position: int) -> None:
        is_cpu = self._distributed.device.type == "cpu"  # torch.manual_seed is slow without a GPU
        (torch.default_generator if is_cpu else torch).manual_seed(hash((self._seed, *position)))

    def _create_loader(
        self, dataset: SceneGraphDataset, keys: Iterable[list[SampleKey]]
    ) -> Iterable[list[Batch]]:
        worker_count, device = self._environment.worker_count, self._distributed.device
        return create_data_loader(
            dataset, worker_count, device, batch_sampler=keys, collate_fn=collate_items
        )


def _flatten_steps(steps: Iterable[Step]) -> Iterator[list[SampleKey]]:
    return (keys for step in steps for keys in step.micro_batches)
