"""DINOv2 as a model's only backbone."""

from torch import Tensor
from torch.nn import functional as F

from relscene.checkpoints.hub import Pretrained
from relscene.models.backbones.dinov2 import PATCH_SIZE, Dinov2Backbone


class Dinov2ThumbnailBackbone(Dinov2Backbone):
    """Also returns "thumbnail" (B, 3, H, W) in -1..1, since DINOv2's tokens retain little color."""

    def __init__(
        self, side: int, layers: tuple[int, ...], pretrained: Pretrained, width: int
    ) -> None:
        super().__init__(side, layers, pretrained, width)
        self.metadata.options["thumbnail"] = True  # the metadata identifies the exported graph

    def forward(self, pixels: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        images = pixels.permute(0, 3, 1, 2).float() / 127.5 - 1
        return super().forward(pixels, sizes) | {"thumbnail": F.avg_pool2d(images, PATCH_SIZE // 2)}
