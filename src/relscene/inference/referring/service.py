"""Parses queries, and passes them to the referrer that suits a model."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path

from relscene.checkpoints.format import Checkpoint
from relscene.inference.input_image import InputImage
from relscene.inference.label_space import LabelSpace, LabelSpaceFactory, NameLists
from relscene.inference.postprocessing import PostProcessConfig
from relscene.inference.referring.description_referrer import DescriptionReferrer
from relscene.inference.referring.evidence import ImageEvidence
from relscene.inference.referring.terms import TermResolver
from relscene.inference.referring.triplet_referrer import TripletReferrer
from relscene.inference.referring.verifier import load_verifier
from relscene.inference.session import InferenceSession
from relscene.inference.triplets import ImagePredictions
from relscene.structures.description import QueryResults
from relscene.structures.matches import Match
from relscene.text.description_parser import parse_description
from relscene.text.query_parser import Query

_CACHE_SIZE = 8  # name lists


class ReferringService:
    """``get_label_space`` and ``detect`` are the model's, which may use an external detector."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        session: InferenceSession,
        factory: LabelSpaceFactory,
        get_label_space: Callable[..., LabelSpace],
        detect: Callable[[InputImage, LabelSpace], ImagePredictions],
        *,
        has_external_detector: bool,
        generic_person: bool,
    ) -> None:
        self._checkpoint, self._session = checkpoint, session
        self._get_label_space, self._detect = get_label_space, detect
        self._has_external_detector = has_external_detector
        self._get_resolver = lru_cache(_CACHE_SIZE)(
            partial(TermResolver, checkpoint, factory, generic_person=generic_person)
        )
        self._get_referrer = lru_cache(_CACHE_SIZE)(self._create_referrer)

    def answer_queries(
        self,
        image: InputImage,
        queries: Iterable[Query],
        names: NameLists,
        top: int,
        threshold: float | None,
    ) -> list[QueryResults[Match]]:
        """Return each query's matches. A ``threshold`` of None is the referrer's default."""
        referrer = self._get_referrer(names)
        threshold = referrer.default_threshold if threshold is None else threshold
        descriptions = [parse_description(query, referrer.vocabulary) for query in queries]
        return referrer.find_matches(image, descriptions, PostProcessConfig(top, threshold))

    def collect_evidence(self, names: NameLists, image: InputImage) -> ImageEvidence:
        """Run an open-vocabulary model on ``image``, with a graph in ``names``."""
        threshold = self._checkpoint.metadata.default_threshold
        return ImageEvidence(self._session, self._get_resolver(names), threshold, image)

    def _create_referrer(self, names: NameLists) -> DescriptionReferrer | TripletReferrer:
        metadata = self._checkpoint.metadata
        if metadata.is_open_vocabulary and not self._has_external_detector:
            verifier = load_verifier(Path(self._checkpoint.origin))
            collect_evidence = partial(self.collect_evidence, names)
            return DescriptionReferrer(self._get_resolver(names), verifier, collect_evidence)
        return TripletReferrer(
            self._session,
            self._get_label_space(*names),
            self._detect if "sgdet" in metadata.tasks else None,
            use_lexicon=metadata.is_open_vocabulary,
        )
