"""``relscene evaluate``: score a graph file or a model against a data set."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from relscene import evaluation
from relscene.cli import options
from relscene.cli.terminal import print_message
from relscene.datasets import Dataset, open_dataset, read_vocabulary
from relscene.datasets.geometry import BoxFrame
from relscene.errors import UsageError
from relscene.evaluation import referring, summary
from relscene.evaluation.image_matching import split_path
from relscene.evaluation.list_files import read_groups, read_triplets
from relscene.evaluation.model_runner import ModelRunner, collect_names
from relscene.evaluation.protocols import (
    DISPLAY_THRESHOLD,
    KS,
    MERGE_IOU,
    RESAMPLES,
    build_settings,
    check_threshold,
)
from relscene.filesystem import check_output_path
from relscene.formats.files import get_format_suffix, open_text_output
from relscene.formats.graph_file import to_line
from relscene.progress import track_progress
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary

if TYPE_CHECKING:
    from relscene.inference.model import Model

_scoring_option = partial(Option, rich_help_panel="Scoring")
_output_option = partial(Option, rich_help_panel="Output")


@options.add_model_options()
@options.add_dataset_options()
def evaluate(
    *,
    truth: Annotated[Path, Option(metavar="DATASET", help="The data set to score against.")],
    predictions: Annotated[
        Path | None,
        Option(metavar="FILE", help="A graph, CSV or COCO file, or custom_prediction.json."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="M", help="A model to run on the images instead.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Predictions to compare with, image by image.")
    ] = None,
    task: Annotated[
        str, _scoring_option(help="sgdet, sgcls, predcls or refer; or VRD's phrase or predicate.")
    ] = "sgdet",
    protocol: Annotated[str, _scoring_option(help="vg, vrd or open-images.")] = "vg",
    merge_duplicates: Annotated[
        bool,
        _scoring_option(
            "--merge-duplicates",
            help=f"Merge boxes of one label at IoU {MERGE_IOU} before the graph constraint.",
        ),
    ] = False,
    ignore_directories: Annotated[
        bool,
        _scoring_option(
            "--ignore-directories", help="Match equal file names in different directories."
        ),
    ] = False,
    k: Annotated[
        list[int] | None,
        _scoring_option(
            "--k", metavar="K", help="A K for recall at K; repeatable.", show_default="20, 50, 100"
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        _scoring_option(
            help="The display threshold, for relation precision and AP.",
            show_default=f"the model's, or {DISPLAY_THRESHOLD} for a file",
        ),
    ] = None,
    vocabulary: Annotated[
        Path | None,
        _scoring_option(
            metavar="PATH", help="Names, or a data set: mean recall divides by its predicates."
        ),
    ] = None,
    seen: Annotated[
        Path | None,
        _scoring_option(
            metavar="DATASET", help="Training data, for zero-shot recall and the groups."
        ),
    ] = None,
    seen_split: Annotated[
        str | None, _scoring_option(help="The split of --seen.", show_default="train")
    ] = None,
    unseen: Annotated[
        Path | None, _scoring_option(metavar="FILE", help="A JSON list of the zero-shot triplets.")
    ] = None,
    groups: Annotated[
        Path | None,
        _scoring_option(metavar="FILE", help="JSON lists of head, body and tail predicates."),
    ] = None,
    resamples: Annotated[
        int, _scoring_option(help="Bootstrap resamples; 0 disables intervals.")
    ] = RESAMPLES,
    seed: Annotated[int, _scoring_option(help="The bootstrap seed.")] = 0,
    as_json: Annotated[
        bool, _output_option("--json", help="Print JSON instead of the table.")
    ] = False,
    per_predicate: Annotated[
        bool, _output_option("--per-predicate", help="Add each predicate's recall to the table.")
    ] = False,
    html: Annotated[
        Path | None, _output_option(metavar="FILE", help="Write a report with charts and examples.")
    ] = None,
    save: Annotated[
        Path | None,
        _output_option(metavar="FILE", help="Write the model's predictions to a graph file."),
    ] = None,
    overwrite: Annotated[
        bool, _output_option("--overwrite", help="Replace existing --html and --save files.")
    ] = False,
    dataset_options: dict[str, Any],
    model_options: dict[str, Any],
) -> None:
    """Score predictions, or a model, against a data set."""
    if (predictions is None) == (model is None):
        raise UsageError("give either --predictions FILE or --model M")
    if model is None and (model_options or save):
        raise UsageError(
            f"{options.format_flag(min(model_options, default='save'))} requires --model"
        )
    if seen_split and not seen:
        raise UsageError("--seen-split requires --seen")

    open_truth = partial(open_dataset, truth, **dataset_options)
    if task.lower() == referring.TASK:
        unsupported = (predictions, baseline, merge_duplicates, k, vocabulary, seen, unseen, groups)
        if any((*unsupported, per_predicate, html, save, threshold is not None)):
            raise UsageError("--task refer accepts only --model, --json and the data set options")

        refer_runner = ModelRunner(dataset := open_truth())
        loaded_model = _load_model(str(model), model_options, dataset, dataset.vocabulary)
        rows = list(
            track_progress(refer_runner.referred(loaded_model), "Referring", len(refer_runner))
        )
        scores = referring.ReferReport.from_scores(rows)
        print(json.dumps(scores.to_dict()) if as_json else scores)
        return _exit_if_failed(refer_runner)
    # Usage errors are raised before a large data set is read or a model is loaded.
    only = dataset_options.get("only")
    inputs = truth, baseline, vocabulary, seen, unseen, groups, only, predictions, Path(model or "")
    _check_outputs(html, save, inputs, overwrite=overwrite)
    build_settings(task, protocol, k or KS, resamples, seed, merge=merge_duplicates)
    file_threshold = DISPLAY_THRESHOLD if threshold is None else threshold
    check_threshold(file_threshold)

    dataset = open_truth()
    _check_outputs(html, save, dataset.files, overwrite=overwrite)
    true_vocabulary = read_vocabulary(vocabulary) if vocabulary else dataset.vocabulary
    score_predictions = partial(
        evaluation.evaluate,
        dataset,
        task=task,
        protocol=protocol,
        merge_duplicates=merge_duplicates,
        ignore_directories=ignore_directories,
        vocabulary=true_vocabulary,
        seen=_open_seen(seen, seen_split, dataset_options.get("box_frame")) if seen else None,
        unseen=read_triplets(unseen, true_vocabulary) if unseen else None,
        groups=read_groups(groups) if groups else None,
        ks=k or KS,
        resamples=resamples,
        seed=seed,
        threshold=file_threshold,
    )
    # The baseline is scored first, so that an error in it does not discard a model's results.
    baseline_report = score_predictions(baseline) if baseline else None
    runner = None
    if predictions is not None:
        report = score_predictions(predictions)
    else:
        runner = ModelRunner(dataset, task)
        loaded_model = _load_model(str(model), model_options, dataset, true_vocabulary)
        displayed: list[SceneGraph] = []
        threshold = loaded_model.default_threshold if threshold is None else threshold
        graphs = track_progress(
            runner.predict_with_display(loaded_model, threshold, displayed),
            "Predicting",
            len(runner) + len(runner.negative_paths),
        )
        if save:
            graphs = _save_predictions(graphs, dataset, save, overwrite=overwrite)
        report = score_predictions(graphs, threshold=threshold, displayed=displayed)

    result = evaluation.compare(report, baseline_report) if baseline_report else report
    # Neither output may be lost because the other fails, whether by a closed pipe or a full disk.
    try:
        if html:
            with open_text_output(html, overwrite=overwrite) as file:
                file.write(evaluation.as_html(result, photo=dataset.photo))
    finally:
        _print_result(result, as_json=as_json, per_predicate=per_predicate)
    return _exit_if_failed(runner)


def _load_model(
    name: str, model_options: dict[str, Any], truth: Dataset, vocabulary: Vocabulary | None
) -> Model:
    """Load a model. An open-vocabulary one takes each name list not given from ``truth``."""
    from relscene.bulk.model_spec import ModelSpec

    spec = ModelSpec.from_options(name, **model_options)
    if spec.checkpoint.metadata.is_open_vocabulary:
        names = collect_names(truth, vocabulary)
        if "detector" in model_options:  # it has its own classes
            names.pop("object_names", None)
        spec = replace(spec, model_options=names | spec.model_options)
    return spec.load_model()


def _exit_if_failed(runner: ModelRunner | None) -> None:
    if runner and runner.failed_paths:
        print_message(
            f"error: unreadable images count as 0 ({len(runner.failed_paths):,}, listed above)"
        )
        raise typer.Exit(1)


def _check_outputs(
    html: Path | None, save: Path | None, inputs: Collection[Path | None], *, overwrite: bool
) -> None:
    """Refuse to replace an input, or any existing file without ``overwrite``."""
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--html {html}: pass a file name that ends in .html")
    if save and get_format_suffix(save) in (".html", ".htm", ".csv", ".tsv"):
        raise UsageError(
            f"--save {save}: this writes a graph file; pass a name that ends in .jsonl"
        )
    for option, path in (("--html", html), ("--save", save)):
        if path:
            options.check_not_input(option, path, inputs)
            check_output_path(path, overwrite=overwrite, option=option)


def _open_seen(path: Path, split: str | None, box_frame: BoxFrame | None) -> Dataset:
    try:
        return open_dataset(path, split=split, box_frame=box_frame)
    except UsageError:
        if split:
            raise
        return open_dataset(path, split="train", box_frame=box_frame)


def _print_result(result: summary.Result, *, as_json: bool, per_predicate: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict(), allow_nan=False))
        for warning in summary.list_warnings(result):
            print_message(f"warning: {warning}")
    else:
        print(evaluation.as_text(result, per_predicate=per_predicate))


def _save_predictions(
    graphs: Iterable[SceneGraph], dataset: Dataset, path: Path, *, overwrite: bool
) -> Iterator[SceneGraph]:
    """Yield ``graphs`` while writing them, each with an image path that matches the truth's."""
    with open_text_output(path, overwrite=overwrite) as file:
        for graph in graphs:
            image_path, parts = os.path.abspath(dataset.photo(graph)), split_path(graph.image or "")
            is_suffix = split_path(image_path)[-len(parts) :] == parts
            file.write(to_line(graph.replace(image=image_path) if is_suffix else graph))
            yield graph
