"""Answers queries with a model that has a fixed vocabulary."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from relscene.checkpoints.hub import MINILM
from relscene.inference.backends import Arrays
from relscene.inference.input_image import InputImage
from relscene.inference.label_space import LabelSpace
from relscene.inference.postprocessing import PostProcessConfig
from relscene.inference.referring import DEFAULT_THRESHOLD, IMAGE_CACHE_SIZE
from relscene.inference.referring.attention_matching import match_attention
from relscene.inference.referring.triplet_matching import match_predictions
from relscene.inference.referring.triplet_query import TripletEncoder, TripletQuery
from relscene.inference.session import InferenceSession
from relscene.inference.triplets import ImagePredictions
from relscene.structures.description import Description, QueryResults
from relscene.structures.matches import Match


class TripletReferrer:
    """``detect`` returns an image's predictions in ``label_space``. It is None for SSAS."""

    default_threshold = DEFAULT_THRESHOLD

    def __init__(
        self,
        session: InferenceSession,
        label_space: LabelSpace,
        detect: Callable[[InputImage, LabelSpace], ImagePredictions] | None,
        *,
        use_lexicon: bool,
    ) -> None:
        self._session, self._label_space, self._detect = session, label_space, detect
        self.vocabulary = label_space.postprocessor.vocabulary
        self._encoder = TripletEncoder(
            self.vocabulary, session.get_label_encoder(MINILM), use_lexicon=use_lexicon
        )
        self._get_matcher = lru_cache(IMAGE_CACHE_SIZE)(self._create_matcher)

    def find_matches(
        self, image: InputImage, descriptions: Sequence[Description], config: PostProcessConfig
    ) -> list[QueryResults[Match]]:
        """Return the matches of each description, best first."""
        matcher = None if image.is_blank else self._get_matcher(image)
        return [
            QueryResults(matcher(query, config) if matcher and query else [], report)
            for query, report in map(self._encoder.encode, descriptions)
        ]

    def _create_matcher(
        self, image: InputImage
    ) -> Callable[[TripletQuery, PostProcessConfig], list[Match]]:
        if self._detect:
            predictions = self._detect(image, self._label_space)
            return partial(match_predictions, image.empty_graph, predictions, self.vocabulary)
        features = self._session.extract_features("attend", [image.views])

        def attend(query: Sequence[int]) -> Arrays:
            restriction = self._label_space.restriction
            rows = np.array([restriction.map_query(query) if restriction else query], np.int64)
            return self._session.run_graph("attend", features | {"query_indices": rows})

        return partial(match_attention, image.empty_graph, attend, self.vocabulary)
