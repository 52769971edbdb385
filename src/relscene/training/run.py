"""A training run: from a recipe to the model, scores and curves in its output directory."""

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from relscene.checkpoints.format import RUN_FILE, Checkpoint
from relscene.datasets import Dataset
from relscene.evaluation import as_html, evaluate
from relscene.evaluation.referring import GRID, ReferReport, score_image
from relscene.inference.backends import RuntimeOptions
from relscene.progress import track_progress
from relscene.structures.graph import SceneGraph
from relscene.training.distributed import DistributedContext
from relscene.training.loss_curves import render_loss_curves
from relscene.training.metric_logger import read_log
from relscene.training.recipe import Recipe
from relscene.training.recipe_loader import plan_training
from relscene.training.run_directory import check_no_model, open_run_directory, write_run_files
from relscene.training.sessions import load_without_export
from relscene.training.stage_runner import StageRunner

log = logging.getLogger(__name__)


def run_recipe(
    recipe: Recipe, data_directory: Path, directory: Path, options: RuntimeOptions | None = None
) -> Checkpoint:
    """Train a model into ``directory``, resuming the run that it contains."""
    options, model_path = options or RuntimeOptions(), directory / RUN_FILE
    distributed = DistributedContext(options)
    check_no_model(directory, exists=distributed.broadcast_result(model_path.exists))
    if options.threads:
        torch.set_num_threads(options.threads)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if not distributed.is_main:
            logger = logging.getLogger("relscene")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        runner = StageRunner(plan_training(recipe, data_directory), directory, options, distributed)
        if distributed.is_main:
            required_bytes = runner.estimate_disk_bytes()
            stack.enter_context(open_run_directory(directory, required_bytes, "stages"))
        checkpoint, files = runner.run_stages(), dict[str, str]()
        if dataset := runner.data.validation_dataset:
            checkpoint, files = _evaluate_checkpoint(
                checkpoint, dataset, recipe.protocol, options, distributed
            )
        if distributed.is_main:
            if rows := read_log(directory):
                files["curves.svg"] = render_loss_curves(rows)
            write_run_files(directory, checkpoint, files)
        distributed.gather([])
    return checkpoint


def _evaluate_checkpoint(
    checkpoint: Checkpoint,
    dataset: Dataset,
    protocol: str,
    options: RuntimeOptions,
    distributed: DistributedContext,
) -> tuple[Checkpoint, dict[str, str]]:
    """Return the checkpoint with scores on its card, and the report files' contents by name."""

    def map_graphs[T](function: Callable[[SceneGraph], T]) -> list[T]:
        indices = track_progress(distributed.shard(range(len(dataset.graphs))), "Evaluating")
        results = dict(distributed.gather([(i, function(dataset.graphs[i])) for i in indices]))
        return [results[index] for index in sorted(results)]

    model = load_without_export(checkpoint, replace(options, device=str(distributed.device)))
    files = {"validation.txt": "\n".join(dataset.names)}
    if "sgdet" in model.tasks:
        graphs = map_graphs(lambda each: model.rank(dataset.photo(each)).replace(image=each.image))
        report = evaluate(dataset, graphs, protocol=protocol, merge_duplicates=True)
        record, metric_names = report.to_dict(), ["R@20", "R@50", "R@100"]
        method = f"SGDet, {protocol} protocol, {report.constraint}"
        if not report.metrics["R@100"]:
            log.warning(
                "Validation R@100 is 0, and object recall is %.0f%%; see scores.html",
                report.metrics["object-recall"],
            )
        if distributed.is_main:
            files["scores.html"] = as_html(report, photo=dataset.photo)
    else:
        rows = map_graphs(lambda graph: score_image(model, dataset.photo(graph), graph))
        record = ReferReport.from_scores(rows).to_dict()
        metric_names = ["subject-IoU", "object-IoU"]
        method = f"refer, on a {GRID} x {GRID} grid"
    files["scores.json"] = json.dumps(record, indent=1)
    scores = {name: round(record["metrics"][name], 1) for name in metric_names}
    scored_on = f"{len(dataset.graphs):,} held-out photos ({method})"
    card = checkpoint.card.model_copy(update={"scores": scores, "scored_on": scored_on})
    return replace(checkpoint, card=card), files
