"""The style and content losses of Gatys et al. (2016), and AdvCam's combination of them."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from kornia.losses import total_variation
from PIL import Image, ImageOps
from torch import Tensor

from physpatch.imaging.conversion import composite_on_white, to_tensor
from physpatch.models.features import FeatureExtractor
from physpatch.models.preprocessing import Size

CONTENT_LAYER_NUMBER = 4  # Diff-PGD uses the fourth convolution of VGG-19.
TOTAL_VARIATION_WEIGHT = 2
MIN_MASK_AREA = 1e-6
MIN_LOSS_SCALE = 1e-12


def select_content_features(feature_maps: list[Tensor]) -> Tensor:
    """Return the content layer's feature map, or the last one if the network has fewer layers."""
    return feature_maps[:CONTENT_LAYER_NUMBER][-1]


def compute_gram_matrix(feature_map: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the `(B, C, C)` Gram matrices, divided by the channel count and the masked area.

    Args:
        feature_map: `(B, C, H, W)` activations.
        mask: `(B, 1, h, w)` weights in [0, 1], at any resolution.
    """
    _, channel_count, height, width = feature_map.shape
    area: Tensor | int = height * width
    if mask is not None:
        mask = F.adaptive_avg_pool2d(mask, (height, width))
        feature_map = feature_map * mask.sqrt()
        area = mask.sum((2, 3))[..., None].clamp_min(MIN_MASK_AREA)
    flattened = feature_map.flatten(2)
    return flattened @ flattened.mT / (channel_count * area)


def compute_total_variation(images: Tensor) -> Tensor:
    """Return the scalar mean total variation of `(B, C, H, W)` images."""
    return total_variation(images, "mean").mean()


@dataclass(frozen=True)
class StyleReference:
    """The Gram matrices of a style image, with the extractor that produced them."""

    extract_features: FeatureExtractor
    gram_matrices: list[Tensor]

    @classmethod
    def from_tensor(
        cls, image: Tensor, mask: Tensor | None, extract_features: FeatureExtractor
    ) -> Self:
        """Return the style of a `(1, 3, H, W)` image within `mask`."""
        feature_maps = extract_features(image)
        gram_matrices = [compute_gram_matrix(feature_map, mask) for feature_map in feature_maps]
        return cls(extract_features, gram_matrices)

    @classmethod
    def from_image(
        cls,
        image: Image.Image,
        mask: Image.Image | None,
        size: Size,
        extract_features: FeatureExtractor,
        device: torch.device,
    ) -> Self:
        """Return the style of `image` within `mask`, on `device`.

        The image is first resized to cover the model's input `size`, so that its textures have
        the same relative scale in the stylised result.
        """
        image = ImageOps.cover(composite_on_white(image), size)
        mask = (mask or Image.new("L", (1, 1), 255)).resize(image.size)
        return cls.from_tensor(
            to_tensor(image).to(device), to_tensor(mask).to(device), extract_features
        )

    def compute_losses(
        self, images: Tensor, content_features: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the `(B,)` content loss, and a `(B,)` style loss for each layer.

        Args:
            images: `(B, 3, H, W)` RGB in [0, 1].
            content_features: The content target, from `select_content_features`.
            mask: The `(B, 1, H, W)` region in which the style is measured.
        """
        feature_maps = self.extract_features(images)
        content_error = select_content_features(feature_maps) - content_features
        content_loss = content_error.square().mean((1, 2, 3))
        style_losses = [
            (compute_gram_matrix(feature_map, mask) - target).square().mean((1, 2))
            for feature_map, target in zip(feature_maps, self.gram_matrices, strict=True)
        ]
        return content_loss, style_losses


class AdvCamDistance:
    """The sum of AdvCam's content, style and smoothness losses (Duan et al., 2020).

    Args:
        reference: The `(1, 3, h, w)` image that provides both the content and the style.
    """

    def __init__(self, reference: Tensor, extract_features: FeatureExtractor) -> None:
        self._style = StyleReference.from_tensor(reference, None, extract_features)
        self._content_features = select_content_features(extract_features(reference))
        self._reference_variation = compute_total_variation(reference)
        # Each loss is divided by the mean square of its target, which makes it scale-invariant.
        targets = self._content_features, *self._style.gram_matrices
        mean_squares = torch.stack([target.square().mean() for target in targets])
        self._loss_scales = mean_squares.clamp_min(MIN_LOSS_SCALE)

    def __call__(self, image: Tensor) -> Tensor:
        content_loss, style_losses = self._style.compute_losses(image, self._content_features)
        losses = torch.cat([content_loss, *style_losses]) / self._loss_scales
        feature_loss = losses[0] + losses[1:].mean()
        added_variation = compute_total_variation(image) - self._reference_variation
        return feature_loss + TOTAL_VARIATION_WEIGHT * added_variation.clamp_min(0)
