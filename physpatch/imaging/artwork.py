"""The artwork that a patch is derived from, with its alpha channel and its edit mask."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from physpatch.imaging.conversion import to_image, to_tensor

CUT_ALPHA_THRESHOLD = 0.5  # A pixel with at least this alpha lies inside the cut line.
MIN_HEIGHT_PX = 2


def resize_bicubic(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize `(B, C, H, W)` images to `size` (height, width), with antialiasing."""
    return F.interpolate(images, size, mode="bicubic", antialias=True)


@dataclass(frozen=True)
class Artwork:
    """An RGBA image in [0, 1]: the unmodified artwork, or a patch at the artwork's resolution.

    Attributes:
        colors: `(1, 3, H, W)` sRGB values, not premultiplied by `alpha`.
        alpha: `(1, 1, H, W)` opacity, which defines the sticker's outline.
        mask: `(1, 1, H, W)` weights, with 1 for an editable pixel.
    """

    colors: Tensor
    alpha: Tensor
    mask: Tensor

    @classmethod
    def from_image(cls, image: Image.Image) -> "Artwork":
        """Return an RGB `image` as opaque, fully editable artwork."""
        colors = to_tensor(image).contiguous()
        ones = torch.ones_like(colors[:, :1])
        return cls(colors, alpha=ones, mask=ones)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width, in pixels."""
        return self.colors.shape[2], self.colors.shape[3]

    @property
    def aspect(self) -> float:
        """The height over the width."""
        height, width = self.size
        return height / width

    @property
    def alpha_image(self) -> Image.Image:
        return to_image(self.alpha)

    def to(self, device: torch.device) -> "Artwork":
        return Artwork(self.colors.to(device), self.alpha.to(device), self.mask.to(device))

    def resize_to_width(self, width_px: int) -> "Artwork":
        """Return a copy that is `width_px` wide, with the same aspect ratio."""
        size = (max(round(width_px * self.aspect), MIN_HEIGHT_PX), width_px)
        colors, alpha, mask = (
            resize_bicubic(channels, size).clamp(0, 1)
            for channels in (self.colors, self.alpha, self.mask)
        )
        return Artwork(colors, alpha, mask)

    def add_delta(self, delta: Tensor) -> "Artwork":
        """Return a copy with a `(1, 3, h, w)` perturbation resized, masked and added.

        Adding a low-resolution `delta` preserves the artwork's finer detail.
        """
        colors = self.colors + self.mask * resize_bicubic(delta, self.size)
        return replace(self, colors=colors.clamp(0, 1))

    def to_rgba(self) -> Tensor:
        """Return the `(1, 4, H, W)` colours and alpha."""
        return torch.cat([self.colors, self.alpha], 1)

    def cut_out(self) -> "Artwork":
        """Return the artwork as printed and cut out: composited on white, with binary alpha."""
        is_inside = self.alpha >= CUT_ALPHA_THRESHOLD
        colors_on_white = torch.lerp(torch.ones_like(self.colors), self.colors, self.alpha)
        return Artwork(
            colors=torch.where(is_inside, colors_on_white, self.colors),
            alpha=is_inside.float(),
            mask=self.mask * self.alpha.where(is_inside, 1),
        )
