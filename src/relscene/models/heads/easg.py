"""EASG (Wang, Gao, Wan, Yang and Guo): transformer context, and a gated frequency prior.

The published text lacks its display equations, so they are reconstructed from its prose. The
layers are pre-norm, and the label decoder corrects the detector's logits.

Shapes: B images, N objects, R pairs, C classes, P predicates, D width.
"""

from torch import Tensor, nn

from relscene.models.attention import EncoderLayer
from relscene.models.heads.config import EasgConfig
from relscene.models.heads.frequency import compute_log_frequencies


class Trsg(nn.Module):
    """One of the two transformer encoders. It is invariant to the order of the objects."""

    def __init__(self, input_width: int, layer_count: int, config: EasgConfig) -> None:
        super().__init__()
        self.projection = nn.Linear(input_width, config.width)
        self.norm = nn.LayerNorm(config.width)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(layer_count))

    def forward(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """inputs (B, N, input_width) and weights (B, N), 0 for padding -> (B, N, D)."""
        states, log_weights = self.projection(inputs), weights.clamp(min=1e-20).log()
        for layer in self.layers:
            states = layer(states, None, log_weights)
        output: Tensor = self.norm(states)
        return output


class LinearDecoder(nn.Module):
    """Classifies each object from its context alone."""

    def __init__(self, config: EasgConfig, class_count: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(config.width, class_count + 1, bias=False)
        nn.init.zeros_(self.classifier.weight)

    def forward(self, context: Tensor, prior: Tensor, forced_labels: Tensor) -> Tensor:
        """context (B, N, D) and prior (B, N, C + 1) -> logits (B, N, C + 1)."""
        logits: Tensor = prior + self.classifier(context)
        return logits


def fuse_features(first: Tensor, second: Tensor) -> Tensor:
    """The paper's fusion function."""
    difference = first - second
    return (first + second).relu() - difference * difference


class AdaptiveReasoning(nn.Module):
    """ARE: fused features, plus a softened frequency prior that the union feature gates."""

    def __init__(self, config: EasgConfig, predicate_count: int) -> None:
        super().__init__()
        self.role_projection = nn.Linear(config.width, 2 * config.union_width)
        self.classifier = nn.Linear(config.union_width, predicate_count + 1)
        self.gate = nn.Linear(config.union_width, predicate_count + 1)
        self.use_log_counts = config.log_counts

    def forward(
        self, subjects: Tensor, objects: Tensor, union: Tensor, frequencies: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Three features (R, union_width) and frequencies -> logits (R, P + 1) and embeddings."""
        embeddings = fuse_features(fuse_features(subjects, objects), union)
        logits = compute_log_frequencies(frequencies) if self.use_log_counts else frequencies
        prior = self.gate(union).sigmoid() * logits.log_softmax(-1)
        return self.classifier(embeddings) + prior, embeddings
