"""The model's draft graphs for a directory, and the uncertainties that order its images."""

from typing import Any

from relscene.errors import ImageError
from relscene.inference.model import Model
from relscene.server.corrections import compute_image_id
from relscene.server.labeling_session import DirectoryImage
from relscene.server.model_registry import ModelRegistry
from relscene.server.progress_log import NamesByParameter
from relscene.server.sockets import warm_up_model
from relscene.structures.graph import SceneGraph

MAX_CACHED_DRAFTS = 2000


class DraftPredictor:
    """Predicts with the default model. The methods that run it belong in the model queue.

    Nothing is persisted, because the next server may have a retrained model at the same path.
    """

    def __init__(self, models: ModelRegistry, name_lists: NamesByParameter) -> None:
        self._models, self._name_lists = models, name_lists
        self.uncertainties: dict[str, float] = {}  # by image key
        self._drafts: dict[str, tuple[float, SceneGraph]] = {}  # by content hash

    def set_name_lists(self, name_lists: NamesByParameter) -> None:
        """Discard all predictions, or raise without a change if the model rejects a name."""
        model = self._models.get_model()
        warm_up_model(model, **_select_name_lists(model, name_lists))
        self._name_lists, self.uncertainties, self._drafts = name_lists, {}, {}

    def get_cached_draft(self, image_id: str | None) -> SceneGraph | None:
        """Return the draft of a content hash, if it is cached."""
        entry = self._drafts.get(image_id or "")
        return entry[1] if entry else None

    def predict_draft(self, image: DirectoryImage, content: bytes) -> SceneGraph:
        """Return the graph of the file's ``content``, and record its uncertainty."""
        model = self._models.get_model()
        options = _select_name_lists(model, self._name_lists)
        try:
            graph = model.predict(content, **options)
        except ImageError:
            image.is_unreadable = True
            raise
        if graph.labels:  # the expected number of false objects and relations
            scores = [each.score for each in graph.objects] + [r.score for r in graph.relations]
            uncertainty = sum(1 - score for score in scores if score is not None)
        else:  # the probability that the best rejected detection is true
            candidates = model.predict(content, top=1, threshold=0, **options).objects
            uncertainty = max((each.score or 0 for each in candidates), default=0)
        self.uncertainties[image.key] = uncertainty
        if len(self._drafts) >= MAX_CACHED_DRAFTS:  # the most certain draft is needed last
            del self._drafts[min(self._drafts, key=lambda image_id: self._drafts[image_id][0])]
        self._drafts[compute_image_id(content)] = uncertainty, graph
        return graph


def _select_name_lists(model: Model, name_lists: NamesByParameter) -> dict[str, Any]:
    """A closed vocabulary has no attributes."""
    ignored_key = None if model.is_open_vocabulary else "attribute_names"
    return {key: names for key, names in name_lists.items() if key != ignored_key}
