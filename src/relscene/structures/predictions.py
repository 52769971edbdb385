"""Model inputs and outputs. ``Array`` is a torch tensor or a NumPy array.

Shapes: B images, N objects, R pairs, C object names, A attribute names, P predicate names, D width.
Boxes are ``[x1, y1, x2, y2]`` normalized to 0..1 of the unpadded image.
"""

from typing import NamedTuple

# The lower bound of the best predicate score within ``triplet_scores``. It distinguishes a pair
# whose predicates all have probability 0 from padding.
MIN_PREDICATE_SCORE = 1e-20


class ImageBatch[Array](NamedTuple):
    """A batch of images at each resolution (view) that a model takes, in the model's order."""

    pixels: tuple[Array, ...]  # per view: (B, H, W, 3) uint8 RGB, padded right and below
    sizes: tuple[Array, ...]  # per view: (B, 2) int64 height and width before padding


class TextEmbeddings[Array](NamedTuple):
    """The names to score. A closed-vocabulary model reads only ``predicate_bias``."""

    objects: Array  # (C, D)
    attributes: Array  # (A, D)
    predicates: Array  # (P, D)
    predicate_bias: Array  # (P,): logit adjustment


class InputObjects[Array](NamedTuple):
    """Caller-supplied objects: boxes for SGCls, plus labels for PredCls."""

    boxes: Array  # (B, N, 4)
    scores: Array  # (B, N): the caller's confidence; 0 marks padding
    pair_indices: Array  # (B, R, 2): the pairs to score; equal indices mark padding
    label_indices: Array | None = None  # (B, N): the nearest object name, or -1 if none is near
    label_embeddings: Array | None = None  # (B, N, D)


class Predictions[Array](NamedTuple):
    """Padded predictions. Padding has score 0, and pairs are sorted by ``triplet_scores``."""

    boxes: Array  # (B, N, 4)
    label_indices: Array  # (B, N)
    object_scores: Array  # (B, N): probability that the object is present; shown to users
    ranking_scores: Array  # (B, N): probability that an annotator labels it; used for ranking
    attribute_scores: Array  # (B, N, A)
    pair_indices: Array  # (B, R, 2)
    predicate_scores: Array  # (B, R, P): probability of each predicate, given both objects
    triplet_scores: Array  # (B, R): both ranking scores times the best predicate score
    object_embeddings: Array  # (B, N, D)
    relation_embeddings: Array  # (B, R, D)
    image_embeddings: Array | None = None  # (B, E): unit vectors in the text encoder's space


class Targets[Array](NamedTuple):
    """Padded ground truth. An index of -1 marks padding."""

    boxes: Array  # (B, N, 4)
    label_indices: Array  # (B, N)
    attribute_indices: Array  # (B, N, K)
    triplets: Array  # (B, R, 3): subject index, object index, predicate index
    source_indices: Array  # (B,): the recipe source of each image
    object_scores: Array  # (B, N): the graph's score, else 1; 0 marks padding
    extras: dict[str, Array]  # the arrays of the model's target builder
