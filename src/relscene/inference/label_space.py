"""The names that a model predicts, as its text input and as its output's labels."""

import threading
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from relscene.checkpoints.format import Checkpoint
from relscene.checkpoints.text_embeddings import embed_texts
from relscene.errors import UsageError
from relscene.inference.adapted_filter import AdaptedFilter
from relscene.inference.adapter import Adapter, read_adapter
from relscene.inference.adapter_mapping import AdapterMapping, list_source_names
from relscene.inference.backends import Backend
from relscene.inference.calibrated_filter import CalibratedFilter
from relscene.inference.graphs import select_fields
from relscene.inference.postprocessing import CalibratedPostProcessor, PostProcessor
from relscene.inference.text_encoder import create_text_graph
from relscene.inference.triplets import ImagePredictions
from relscene.inference.vocabulary_restriction import VocabularyRestriction
from relscene.structures.boxes import Floats
from relscene.structures.name_table import pack_name_table
from relscene.structures.predictions import TextEmbeddings
from relscene.structures.vocabulary import Vocabulary
from relscene.text.name_tables import ModelNames, NameTableBuilder

type Names = Iterable[str] | None

MAX_NAME_COUNT, MAX_NAME_LENGTH = 10_000, 200
_CACHE_SIZE = 8
# Concurrent calls with the same new names must not each load the tokenizer and encode them.
_embedding_lock = threading.Lock()


class NameLists(NamedTuple):
    """The names of each kind that an output may contain."""

    object_names: tuple[str, ...]
    predicate_names: tuple[str, ...]
    attribute_names: tuple[str, ...]

    def override(self, *lists: Names) -> NameLists:
        """Return a copy with each list that is not None, validated."""
        rows = zip(self._fields, self, lists, strict=True)
        return NameLists(
            *(old if new is None else _check_names(key, new) for key, old, new in rows)
        )


def _check_names(keyword: str, values: Iterable[str]) -> tuple[str, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UsageError(f"{keyword} must be a list of names, not {values!r}")
    names = tuple(values)
    if len(names) > MAX_NAME_COUNT:
        raise UsageError(f"{keyword} has {len(names):,} names; the limit is {MAX_NAME_COUNT:,}")
    if not names and keyword != "attribute_names":
        raise UsageError(f"{keyword} is empty; omit it to use the model's own names")
    for name in names:
        if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_LENGTH:
            raise UsageError(
                f"{keyword} must hold names of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.60}"
            )
    return tuple(dict.fromkeys(map(str, names)))


class LabelSpace(NamedTuple):
    """What one call predicts."""

    text: TextEmbeddings[Floats]
    postprocessor: PostProcessor
    restriction: VocabularyRestriction | None = None  # for a closed vocabulary with name lists
    is_filtered: bool = False  # whether the call's threshold is positive
    adapter_mapping: AdapterMapping | None = None  # for a few-shot model

    def map_predictions(
        self,
        predictions: ImagePredictions,
        *,
        has_boxes: bool = False,
        labels: Sequence[str] | None = None,
    ) -> ImagePredictions:
        """Express a network's output in this space's names. Supplied boxes and labels stay."""
        if mapping := self.adapter_mapping:
            return mapping.map_predictions(predictions, has_boxes=has_boxes, labels=labels)
        if self.restriction is None:
            return self.remove_unused_columns(predictions)
        if labels is None:
            predictions = self.restriction.map_objects(predictions, keep_rows=has_boxes)
        return self.restriction.map_predicates(predictions, is_filtered=self.is_filtered)

    def remove_unused_columns(self, predictions: ImagePredictions) -> ImagePredictions:
        """Keep one predicate score per name. A network returns one per row of its table."""
        predicate_count = len(self.postprocessor.vocabulary.predicates)
        scores = predictions.predicate_scores[:, :predicate_count]
        return predictions._replace(predicate_scores=scores)


class LabelSpaceFactory:
    """Builds a checkpoint's label spaces. ``get_label_space`` caches the last few."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend | None,
        logit_adjust: float = 0.0,
        *,
        generic_person: bool = False,
    ) -> None:
        self._checkpoint, self._backend = checkpoint, backend
        self._logit_adjust, self._generic_person = logit_adjust, generic_person
        vocabulary = checkpoint.vocabulary
        self.default_names = NameLists(
            vocabulary.objects, vocabulary.predicates, checkpoint.attribute_names
        )
        self._adapter = read_adapter(checkpoint)
        self.get_label_space = lru_cache(_CACHE_SIZE)(self._build_label_space)
        self.table_builder = self.text_graph = None
        if source := checkpoint.metadata.text_encoder:
            self.text_graph = create_text_graph(source, checkpoint.config)
            names = TypeAdapter(ModelNames).validate_python(checkpoint.config["names"])
            self.table_builder = NameTableBuilder(
                names,
                select_fields("names", checkpoint.tensors),
                self.embed_texts,
                # A fine-tuned model.
                prefer_native=checkpoint.base.vocabulary.objects == names.native_objects,
            )

    def embed_texts(self, texts: Sequence[str]) -> Floats:
        """Return unit vectors from an open-vocabulary model's text encoder."""
        graph, backend = self.text_graph, self._backend
        assert graph is not None

        def encode_tokens(token_embeddings: Floats) -> Floats:
            assert backend is not None
            outputs = (
                backend.run_graph(graph, {"token_embeddings": row[None]})
                for row in token_embeddings
            )
            return np.vstack([backend.download(each)["embeddings"] for each in outputs])

        with _embedding_lock:
            return embed_texts(texts, graph.pretrained[0], encode_tokens)

    def _build_label_space(self, names: NameLists, labels: Sequence[str] = ()) -> LabelSpace:
        if self._adapter is None or labels:
            return self.build_network_space(names, labels)
        threshold = self._checkpoint.metadata.default_threshold
        return self.build_adapted_space(names, self._adapter, threshold)

    def build_adapted_space(
        self, names: NameLists, adapter: Adapter, default_threshold: float
    ) -> LabelSpace:
        """Return the space in which ``adapter`` predicts those of ``names`` that it has."""
        vocabulary, source_names, mapping = Vocabulary(*names[:2]), names, None
        if any(vocabulary.find_object(name) is not None for name in adapter.metadata.objects):
            source = list_source_names(adapter.metadata, vocabulary)
            source_names = NameLists(source.objects, source.predicates, names.attribute_names)
            score_objects = self._create_filter(source_names).score_objects
            mapping = AdapterMapping(adapter, source, vocabulary, score_objects)
        else:
            adapter = adapter._replace(metadata=adapter.metadata.model_copy(update={"objects": ()}))
        thresholds = default_threshold, self._checkpoint.base.metadata.default_threshold
        adapted_filter = AdaptedFilter(self._create_filter(names), adapter, *thresholds)
        postprocessor = CalibratedPostProcessor(vocabulary, adapted_filter)
        text = self.build_network_space(source_names).text
        return LabelSpace(text, postprocessor, adapter_mapping=mapping)

    def build_network_space(self, names: NameLists, labels: Sequence[str] = ()) -> LabelSpace:
        """Return the space without an adapter.

        ``labels`` are an external detector's, which replace the object names in the output.
        """
        checkpoint, builder = self._checkpoint, self.table_builder
        vocabulary = Vocabulary(labels or names.object_names, names.predicate_names)
        if builder is None:
            return self._build_closed_label_space(names, vocabulary)
        predicate_table = builder.build_predicates(names.predicate_names)
        log_priors = checkpoint.tensors["relation_head.log_priors"].max(axis=1)
        log_priors = log_priors[predicate_table.learned_indices].clip(predicate_table.log_priors)
        tables = (
            builder.build_objects(names.object_names, generic_person=self._generic_person),
            builder.build_attributes(names.attribute_names),
            predicate_table,
        )
        objects, attributes, predicates = map(pack_name_table, tables)
        bias = -self._logit_adjust * log_priors.astype(np.float32)
        text = TextEmbeddings(objects, attributes, predicates, bias)
        calibrated_filter = self._create_filter(names, labels)
        return LabelSpace(text, CalibratedPostProcessor(vocabulary, calibrated_filter))

    def _create_filter(self, names: NameLists, labels: Sequence[str] = ()) -> CalibratedFilter:
        calibration, builder = dict(self._checkpoint.config["calibration"]), self.table_builder
        assert builder is not None
        if labels:  # that detector's scores are kept
            calibration = {k: v for k, v in calibration.items() if not k.startswith("object_")}
            calibration["object_logit"] = 1
        label_embeddings = None if labels else builder.embed_labels(names.object_names)
        return CalibratedFilter(
            names.predicate_names, names.attribute_names, calibration, label_embeddings
        )

    def _build_closed_label_space(self, names: NameLists, vocabulary: Vocabulary) -> LabelSpace:
        checkpoint, default_names = self._checkpoint, self.default_names
        if names.attribute_names not in ((), default_names.attribute_names):
            raise UsageError(
                "attribute_names: this model has a closed vocabulary without attributes; "
                "omit the list, or use a model such as default"
            )
        objects, predicates, attributes = (np.zeros((len(x), 1), np.float32) for x in default_names)
        bias = -self._logit_adjust * checkpoint.tensors["log_prior"].astype(np.float32)
        text = TextEmbeddings(objects, attributes, predicates, bias)
        if names == default_names:
            return LabelSpace(text, PostProcessor(vocabulary))
        restriction = VocabularyRestriction(checkpoint.vocabulary, Vocabulary(*names[:2]))
        postprocessor = PostProcessor(vocabulary, restriction.create_triplet_filter())
        return LabelSpace(text, postprocessor, restriction)


def build_text_embeddings(checkpoint: Checkpoint, logit_adjust: float) -> TextEmbeddings[Floats]:
    """Return the text input for the checkpoint's own names, or its base's. It needs no encoder."""
    factory = LabelSpaceFactory(checkpoint.base, None, logit_adjust)
    return factory.get_label_space(factory.default_names).text
