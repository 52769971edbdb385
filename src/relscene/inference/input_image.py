"""An image that is decoded and resized for a model."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from relscene.inference.preprocessing import Views
from relscene.structures.graph import SceneGraph

# An image whose channels vary by no more than this is blank, whatever a network predicts.
_MAX_BLANK_RANGE = 6


@dataclass(frozen=True, eq=False)
class InputImage:
    """Images with equal sizes and pixels are equal, so one can be a cache key."""

    empty_graph: SceneGraph  # only the image's name and size
    views: Views
    decoded: Image.Image | None  # for an external detector

    @property
    def is_blank(self) -> bool:
        """Whether the image has one color."""
        return all(np.ptp(self.views[-1][..., i]) <= _MAX_BLANK_RANGE for i in range(3))

    @cached_property
    def _digest(self) -> bytes:
        size = repr((self.empty_graph.width, self.empty_graph.height)).encode()
        return hashlib.sha256(b"".join([size, *(view.tobytes() for view in self.views)])).digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InputImage) and self._digest == other._digest
