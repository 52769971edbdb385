"""Base classes of modules whose weights come from the Hugging Face hub."""

import torch
from torch import Tensor, nn

from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.metadata import BackboneMetadata
from relscene.errors import ModelError
from relscene.models.layers import map_unpadded

FLIPPED_PREFIX = "flipped_"


def copy_pretrained_weights(module: nn.Module, source: Pretrained, *prefixes: str) -> None:
    """Fill ``module`` from ``source``, whose names are the module's after one of ``prefixes``."""
    weights, state = source.read_weights(), {}
    for name, expected in module.state_dict().items():
        matches = [weights[key] for prefix in prefixes or [""] if (key := prefix + name) in weights]
        if matches and matches[0].shape == expected.shape:
            state[name] = torch.from_numpy(matches[0])
        elif not name.endswith("num_batches_tracked"):
            raise ModelError(
                f"{source.name} has no tensor {name!r} of shape {tuple(expected.shape)}"
            )
    module.load_state_dict(state, strict=False)


class PretrainedModule(nn.Module):
    """A frozen module whose tensors are those of the same names in ``pretrained``.

    It is built with random weights. Checkpoints name ``pretrained`` and omit its tensors.
    """

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.pretrained = pretrained

    def load_pretrained(self) -> None:
        """Read the weights, downloading them on first use, and freeze them."""
        copy_pretrained_weights(self, self.pretrained)
        self.requires_grad_(requires_grad=False)


class FrozenBackbone(PretrainedModule):
    """Maps one view to the feature ``feature_name``.

    With ``flip`` it also returns the flipped image's feature, under ``FLIPPED_PREFIX``.
    """

    feature_name: str

    def __init__(self, metadata: BackboneMetadata, *, flip: bool) -> None:
        assert metadata.pretrained is not None
        super().__init__(metadata.pretrained)
        self.flip = flip
        self.metadata = metadata.model_copy(update={"options": metadata.options | {"flip": flip}})

    def encode_images(self, pixels: Tensor) -> Tensor:
        """Return the feature of unpadded pixels (B, H, W, 3)."""
        raise NotImplementedError

    def get_int8_sites(self) -> list[nn.Module]:
        """Return the modules whose inputs are int8. Checkpoints store ranges in this order."""
        raise NotImplementedError

    def forward(self, pixels: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        def encode_views(images: Tensor) -> tuple[Tensor, ...]:
            if not self.flip:
                return (self.encode_images(images),)
            return self.encode_images(torch.cat([images, images.flip(2)])).chunk(2)

        names = self.feature_name, FLIPPED_PREFIX + self.feature_name
        return dict(zip(names, map_unpadded(encode_views, pixels, sizes), strict=False))
