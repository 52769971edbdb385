"""A few-shot run: from a data set to the model and the report in its output directory."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from relscene.checkpoints.format import (
    BASE_LOG_PRIOR,
    RUN_FILE,
    Checkpoint,
    find_checkpoint,
    read_checkpoint,
)
from relscene.checkpoints.metadata import AdapterMetadata, BaseMetadata
from relscene.errors import DataError
from relscene.evaluation import compare
from relscene.inference.adapter import Adapter
from relscene.inference.backends import RuntimeOptions
from relscene.inference.label_space import LabelSpace, LabelSpaceFactory, NameLists
from relscene.inference.postprocessing import BENCHMARK_TOP, PostProcessConfig
from relscene.progress import track_progress
from relscene.structures.graph import SceneGraph
from relscene.structures.name_table import unpack_name_table
from relscene.structures.vocabulary import Vocabulary
from relscene.training.few_shot.calibration import fit_calibration
from relscene.training.few_shot.fitting import fit_adapter
from relscene.training.few_shot.report import FewShotReport, build_graphs, score_samples
from relscene.training.few_shot.samples import Sample, SampleBuilder, extend_names
from relscene.training.few_shot.settings import FewShotRecipe
from relscene.training.run_directory import check_no_model, open_run_directory, write_run_files
from relscene.training.sources import TrainingSet, read_training_set, respell_names
from relscene.training.stage_runner import compute_log_prior, create_model_card

log = logging.getLogger(__name__)

_FOLD_COUNT, _MIN_IMAGE_COUNT, _MAX_NAME_COUNT = 5, 2, 1000
# Cross-validation stops after the fold that reaches the first, and a fold has at most the second.
_SUFFICIENT_HELD_OUT_COUNT, _MAX_FOLD_SIZE = 100, 1000
_DISK_BYTES_PER_IMAGE = 1_200_000
_CALIBRATION_CONFIG = PostProcessConfig(BENCHMARK_TOP, threshold=0.002)


def run_few_shot(
    recipe: FewShotRecipe, data_directory: Path, directory: Path, options: RuntimeOptions
) -> Checkpoint:
    """Train a model into ``directory``, reusing the predictions of an interrupted run."""
    check_no_model(directory, exists=(directory / RUN_FILE).exists())
    base = read_checkpoint(find_checkpoint(recipe.initial_checkpoint)).base
    data = read_training_set(recipe, data_directory, keep_negatives=True)
    _check_data(data, data_directory)
    names = NameLists(data.vocabulary.objects, data.vocabulary.predicates, data.attribute_names)
    names.override(*names)  # refuses names that a model cannot take
    cache_directory = directory / "predictions"
    image_count = len(data.examples) + len(data.validation_examples)
    model_bytes = sum(tensor.nbytes for tensor in base.tensors.values())
    required_bytes = model_bytes + image_count * _DISK_BYTES_PER_IMAGE
    with open_run_directory(directory, required_bytes, cache_directory.name):
        cache_directory.mkdir(exist_ok=True)
        log.info("Predicting %d images with %s", image_count, recipe.initial_checkpoint)
        builder = SampleBuilder(base, options, cache_directory)
        source = _select_source_names(builder, data, names, keep_names=recipe.keep_names)
        name_lists = NameLists(source.objects, source.predicates, ()), names
        samples, validation = (
            builder.build_samples(examples, name_lists, "Predicting") if examples else []
            for examples in (data.examples, data.validation_examples)
        )
        metadata = AdapterMetadata(
            objects=names.object_names,
            predicates=names.predicate_names,
            source_objects=source.objects,
            source_predicates=source.predicates,
            threshold=base.metadata.default_threshold,
        )
        adapter, report = _fit_and_evaluate(
            samples, validation, metadata, builder.label_spaces, recipe
        )
        files = report.render_files()
        checkpoint = _create_checkpoint(base, adapter, report, data, recipe)
        write_run_files(directory, checkpoint, files)
        for path in cache_directory.glob(f"{'[0-9a-f]' * 32}.safetensors"):
            path.unlink()
        with suppress(OSError):  # it also holds other files
            cache_directory.rmdir()
    report.log_summary()
    return checkpoint


def _check_data(data: TrainingSet, path: Path) -> None:
    count = len({example.image_hash for example in data.examples if example.graph.predicates})
    if count < _MIN_IMAGE_COUNT:
        raise DataError(
            f"{path}: too little data: training needs {_MIN_IMAGE_COUNT} different photos with a "
            f"relation, and there are {count}; about 30 give useful scores"
        )
    validation = data.validation_examples
    if validation and not any(e.graph.predicates and e.image_path for e in validation):
        raise DataError(f"{path}: the validation set has no photo with a relation")
    if (
        count := max(len(data.vocabulary.objects), len(data.vocabulary.predicates))
    ) > _MAX_NAME_COUNT:
        raise DataError(
            f"{path} has {count:,} names of one kind, and few-shot training takes "
            f"{_MAX_NAME_COUNT:,}; use `relscene train default`"
        )


def _select_source_names(
    builder: SampleBuilder, data: TrainingSet, names: NameLists, *, keep_names: bool
) -> Vocabulary:
    """Return the names for the network. A short list leaves more detections for each name."""
    if keep_names:
        return extend_names(Vocabulary(*builder.label_spaces.default_names[:2]), data.vocabulary)
    text = builder.label_spaces.get_label_space(names).text
    if unpack_name_table(text.objects).is_native.any():  # it was trained on these very names
        return data.vocabulary
    aliases = dict.fromkeys(builder.find_aliases(data.examples))
    return extend_names(data.vocabulary, Vocabulary(aliases, ()))


def _list_folds(samples: Sequence[Sample]) -> list[set[str]]:
    """Return each fold's image hashes. Images with and without relations are spread evenly."""
    positives = {sample.example.image_hash for sample in samples if sample.graph.predicates}
    hashes = sorted({s.example.image_hash for s in samples}, key=lambda h: (h not in positives, h))
    count = max(min(_FOLD_COUNT, len(hashes)), -(-len(hashes) // _MAX_FOLD_SIZE))
    used_count = -(-_SUFFICIENT_HELD_OUT_COUNT * count // len(positives))
    return [set(hashes[index::count]) for index in range(min(used_count, count, _FOLD_COUNT))]


def _fit_and_evaluate(
    samples: Sequence[Sample],
    validation: Sequence[Sample],
    metadata: AdapterMetadata,
    factory: LabelSpaceFactory,
    recipe: FewShotRecipe,
) -> tuple[Adapter, FewShotReport]:
    """Calibrate by cross-validation, which also gives the report if ``validation`` is empty."""
    names = NameLists(metadata.objects, metadata.predicates, ())
    fit = partial(fit_adapter, metadata=metadata, recipe=recipe)
    folds = [
        (
            fit([sample for sample in samples if sample.example.image_hash not in hashes]),
            [sample for sample in samples if sample.example.image_hash in hashes],
        )
        for hashes in track_progress(_list_folds(samples), "Cross-validating")
    ]

    def predict_held_out() -> Iterator[tuple[SceneGraph, SceneGraph]]:
        for fold_adapter, held_out in folds:
            space = factory.build_adapted_space(names, fold_adapter, metadata.threshold)
            for sample in held_out:
                truth, predictions = sample.read_truth(), sample.read_predictions()
                yield truth, build_graphs(truth, predictions, space, _CALIBRATION_CONFIG)[1]

    calibration = fit_calibration(predict_held_out(), recipe.recall_weight)
    adapter, threshold = fit(samples), calibration.threshold
    by_image: dict[str | None, tuple[Sample, LabelSpace]] = {}  # the evaluator takes each once
    for fold_adapter, held_out in [(adapter, validation)] if validation else folds:
        space = factory.build_adapted_space(
            names, calibration.apply_to_adapter(fold_adapter), threshold
        )
        by_image |= {sample.graph.image: (sample, space) for sample in held_out}
    scored, spaces = zip(*by_image.values(), strict=True)
    zero_shot_spaces = [factory.get_label_space(names)] * len(scored)
    comparison = compare(
        score_samples(scored, spaces, threshold, recipe.protocol),
        score_samples(scored, zero_shot_spaces, metadata.threshold, recipe.protocol),
    )
    method = f"{len(scored):,} held-out photos" + ("" if validation else ", by cross-validation")
    return calibration.apply_to_adapter(adapter), FewShotReport(comparison, samples, scored, method)


def _create_checkpoint(
    base: Checkpoint,
    adapter: Adapter,
    report: FewShotReport,
    data: TrainingSet,
    recipe: FewShotRecipe,
) -> Checkpoint:
    """Return ``base`` with the data's names, and with ``adapter`` unless that is worse."""
    names, attribute_names = data.vocabulary, data.attribute_names
    if recipe.keep_names:
        objects = respell_names(base.vocabulary.objects, names.objects, names.find_object)
        predicates = respell_names(
            base.vocabulary.predicates, names.predicates, names.find_predicate
        )
        names = Vocabulary(
            dict.fromkeys([*objects, *names.objects]),
            dict.fromkeys([*predicates, *names.predicates]),
        )
        attribute_names = tuple(dict.fromkeys(base.attribute_names + attribute_names))
    threshold = base.metadata.default_threshold
    changes: dict[str, object] = {
        "base": BaseMetadata(
            objects=base.vocabulary.objects,
            predicates=base.vocabulary.predicates,
            attributes=base.attribute_names,
            default_threshold=threshold,
        )
    }
    tensors = {**base.tensors, BASE_LOG_PRIOR: base.tensors["log_prior"]}
    tensors["log_prior"] = compute_log_prior(data.examples, names.predicates)
    if report.outcome != "worse":
        threshold = threshold if recipe.keep_names else adapter.metadata.threshold
        changes |= {"adapter": adapter.metadata, "default_threshold": threshold}
        tensors |= adapter.to_tensors()
    description = recipe.description or "Few-shot fine-tuned"
    card = create_model_card(recipe, data.examples, base).model_copy(
        update={
            "description": f"{description}. {report.verdict}",
            "scores": report.get_scores(),
            "scored_on": f"{report.method} (SGDet, {recipe.protocol} protocol)",
        }
    )
    metadata = base.metadata.model_copy(update=changes)
    return Checkpoint(base.config, metadata, names, card, tensors, attribute_names)
