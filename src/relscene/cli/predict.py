"""``relscene predict``: scene graphs of images or videos."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from PIL import Image
from typer import Argument, Option

import relscene
from relscene.bulk.job import PredictionJob, PredictionResult
from relscene.bulk.model_spec import ModelSpec
from relscene.bulk.object_file import ObjectFile
from relscene.bulk.resumable_output import ResumableOutput, open_resumable_output
from relscene.bulk.sources import (
    ErrorHandler,
    SourceScan,
    are_videos,
    drop_leading_invalid_images,
    scan_sources,
)
from relscene.bulk.visualization_writer import VisualizationWriter
from relscene.checkpoints.format import find_checkpoint
from relscene.cli import options
from relscene.cli.failures import FailureReporter
from relscene.cli.feature_writer import write_features
from relscene.cli.output_target import OutputFormat, OutputTarget
from relscene.cli.terminal import print_message
from relscene.cli.video_options import check_video_flags, declare_video_options
from relscene.cli.writers import filter_writable_paths, write_results
from relscene.errors import UsageError
from relscene.formats.image import ImageSource
from relscene.inference.postprocessing import PostProcessConfig
from relscene.inference.triplet_filter import DEFAULT_TOP
from relscene.progress import track_progress
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary
from relscene.video.live_sources import is_live_source

_DisplayOption = partial(Option, rich_help_panel="What is shown")
_ClusterOption = partial(Option, rich_help_panel="Ray cluster")


@options.add_model_options()
@options.add_option_group("video_options", declare_video_options)
def predict(
    source_names: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Images and directories; videos; or one of camera:N, - and a stream address.",
        ),
    ],
    *,
    model: options.ModelName = "default",
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A file to write, or a graph file to resume.")
    ] = None,
    format: Annotated[
        OutputFormat | None,
        Option(case_sensitive=False, show_default="text, or by the name of --out"),
    ] = None,
    draw: Annotated[
        Path | None, Option(metavar="DIR", help="Save annotated images or videos here.")
    ] = None,
    side_by_side: Annotated[
        bool, Option("--side-by-side", help="Draw RRM's rough graph beside its refined one.")
    ] = False,
    objects: Annotated[
        Path | None,
        Option(metavar="DATASET", help="Use the boxes and labels of this file or directory."),
    ] = None,
    ignore_directories: Annotated[
        bool, Option("--ignore-directories", help="Match --objects by file name alone.")
    ] = False,
    features: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Save a vector for each object and relation.")
    ] = None,
    overwrite: options.Overwrite = False,
    top: Annotated[
        int, _DisplayOption(metavar="N", help="At most this many relations.")
    ] = DEFAULT_TOP,
    threshold: Annotated[
        float | None,
        _DisplayOption(
            metavar="T",
            help="Minimum score; 0 gives the unfiltered ranked list.",
            show_default="the model's",
        ),
    ] = None,
    predicates_per_pair: Annotated[
        int, _DisplayOption(metavar="K", help="Maximum predicates per object pair.")
    ] = 1,
    batch_size: options.BatchSize = None,
    ray: Annotated[
        str | None,
        _ClusterOption(metavar="ADDRESS", help="A Ray cluster: HOST:PORT, auto or local."),
    ] = None,
    workers: Annotated[
        int | None,
        _ClusterOption(metavar="N", min=1, help="Ray workers.", show_default="as many as fit"),
    ] = None,
    video_options: dict[str, Any],
    model_options: dict[str, Any],
) -> None:
    """Predict the scene graph of each image, or of a video's frames."""
    target = OutputTarget(out, format, overwrite=overwrite)
    model_spec = ModelSpec.from_options(model, **model_options)
    if threshold is None:  # resolved here, because the fingerprint includes it
        threshold = model_spec.checkpoint.metadata.default_threshold
    config = PostProcessConfig(top, threshold, predicates_per_pair)
    if side_by_side and (not draw or objects or len(model_spec.checkpoint.stages) < 2):
        raise UsageError("--side-by-side needs --draw and a model with stages, such as rrm")
    sources, is_live = list(map(Path, source_names)), any(map(is_live_source, source_names))
    is_video = is_live or are_videos(sources)
    if is_video and (objects or features or side_by_side or ray is not None):
        raise UsageError(
            "--objects, --features, --side-by-side and --ray are for images, not videos"
        )
    if ray is not None and (features or "detector" in model_options):
        raise UsageError("--features and --detector cannot be combined with --ray")
    if objects and "detector" in model_options:
        raise UsageError("give either --objects or --detector")
    if features:
        options.check_output_file("--features", features, [".npz"], overwrite=overwrite)
    check_video_flags(video_options, is_video=is_video, is_live=is_live)
    cluster = None
    if ray is not None:
        from relscene.bulk.cluster import Cluster

        cluster = Cluster(ray, workers, model_spec)
    elif workers:
        raise UsageError("--workers needs --ray; for this machine alone, add --ray local")

    failures, load_model = FailureReporter(), cache(model_spec.load_model)
    if is_live:
        from relscene.cli.streams import predict_live_source

        if len(sources) > 1 or draw or batch_size:
            raise UsageError("a live source takes no other SOURCE, --draw or --batch-size")
        target.check_conflicts([find_checkpoint(model)], is_resumable=False)
        predict_live_source(source_names[0], config, load_model, target, **video_options)
        return
    scan = scan_sources(sources, failures.report_file)
    paths = list(scan.paths.values())
    is_resumable = target.format == "jsonl" and not (is_video or features)
    input_paths = [*paths, find_checkpoint(model), *filter(None, [objects])]
    target.check_conflicts(input_paths, is_resumable=is_resumable)
    if is_video:
        from relscene.cli.videos import predict_videos

        job = PredictionJob(paths, config, batch_size)
        predict_videos(job, load_model, target, failures, draw_directory=draw, **video_options)
        failures.exit_on_failure()
        return

    def render_result(source: ImageSource, graph: SceneGraph) -> Image.Image:
        if not side_by_side:
            return relscene.draw(source, graph)
        stage_graphs = load_model().predict_stages(source, **asdict(config))
        return relscene.draw_side_by_side(source, stage_graphs)

    def discard_image(path: Path, reason: str) -> None:
        failures.report_file(path, reason)
        if visualizations:
            visualizations.remove_visualization(path)

    paths = filter_writable_paths(paths, target, failures.report_file)
    object_file = None
    if objects:
        object_file = ObjectFile.read(objects, paths, ignore_directories=ignore_directories)
    fingerprint = _compute_fingerprint(model_spec, config, object_file)
    with_titles = len(paths) > 1 or any(map(os.path.isdir, sources))
    with ExitStack() as stack:
        output, visualizations = None, None
        if draw:
            style = f"{fingerprint}-{side_by_side}"
            visualizations = VisualizationWriter(draw, render_result, style, failures.report_file)
        if out and target.format == "jsonl":
            output = stack.enter_context(
                open_resumable_output(out, fingerprint, overwrite=overwrite)
            )
            paths = _resume_run(output, scan, visualizations, failures.report_file, object_file)
        paths = drop_leading_invalid_images(paths, discard_image)
        job = PredictionJob(paths, config, batch_size, object_file, with_features=bool(features))
        results: Iterator[PredictionResult] = iter(())
        if paths and cluster:
            results = stack.enter_context(closing(cluster.run_job(job, discard_image)))
        elif paths:
            # The model is loaded first, because the progress bar would hide those of its downloads.
            results = job.run(load_model(), discard_image)
        if len(paths) > 1:
            results = track_progress(results, "Predicting", len(paths))
        if features:
            results = write_features(results, features, overwrite=overwrite)
        if visualizations:
            results = visualizations.write_results(results)
        if output:
            for result in results:
                output.append_result(result)
        elif first_result := next(results, None):
            vocabulary = (model_spec if cluster else load_model()).vocabulary
            if objects and target.format == "label-studio":  # the model's labels are not used
                vocabulary = Vocabulary((), vocabulary.predicates)
            write_results(
                chain([first_result], results), target, vocabulary, with_titles=with_titles
            )
    failures.exit_on_failure()


def _compute_fingerprint(
    spec: ModelSpec, config: PostProcessConfig, object_file: ObjectFile | None
) -> str:
    """Return ``made_by``. Graph files store it, so its value must not change."""
    stage = spec.model_options.get("stage") or spec.checkpoint.stages[-1]
    objects_fingerprint = object_file and object_file.fingerprint
    return spec.compute_fingerprint(config, spec.logit_adjust, stage, objects_fingerprint)


def _resume_run(
    output: ResumableOutput,
    scan: SourceScan,
    visualizations: VisualizationWriter | None,
    on_error: ErrorHandler,
    object_file: ObjectFile | None,
) -> list[Path]:
    """Update the stored graphs and visualizations, and return the images that need a prediction."""
    # Supplied objects are matched by file name, so a renamed image may have other objects.
    plan = output.resume(scan, on_error, allow_renaming=object_file is None)
    if visualizations:
        for path in plan.obsolete_paths:
            visualizations.remove_visualization(path)
        for result in output.read_results(scan):
            if not visualizations.is_current(result):
                visualizations.write_result(result)
    if done_count := len(scan.paths) - len(plan.pending_paths):
        print_message(f"{done_count:,} of {len(scan.paths):,} images are done already")
    return plan.pending_paths
