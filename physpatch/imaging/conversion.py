"""Conversions between PIL images, tensors and encoded bytes.

torch is imported on demand, because the printing commands use this module without tensors.
"""

import io
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from torch import Tensor


def to_tensor(image: Image.Image) -> "Tensor":
    """Return an 8-bit image as a `(1, C, H, W)` float32 tensor in [0, 1]."""
    import torch

    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None] / 255


def to_image(tensor: "Tensor") -> Image.Image:
    """Return a `(C, H, W)` or `(1, C, H, W)` tensor as an 8-bit image, clamped to [0, 1]."""
    pixels = tensor.detach().reshape(tensor.shape[-3:]).clamp(0, 1).mul(255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def to_batch(images: Iterable[Image.Image]) -> "Tensor":
    """Return equally sized images as a contiguous `(B, C, H, W)` float32 tensor in [0, 1]."""
    import torch

    return torch.cat([to_tensor(image).contiguous() for image in images])


def composite_on_white(image: Image.Image) -> Image.Image:
    """Return `image` as RGB, alpha-composited over a white background."""
    if image.mode == "RGB":
        return image
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def downscale_image(image: Image.Image, short_side_px: int) -> Image.Image:
    """Return `image` as RGB on white, area-resampled if its short side exceeds `short_side_px`."""
    image = composite_on_white(image)
    if min(image.size) <= short_side_px:
        return image
    size = [round(side * short_side_px / min(image.size)) for side in image.size]
    # OpenCV is several times as fast as Pillow's filters, and it releases the GIL.
    return Image.fromarray(cv2.resize(np.asarray(image), size, interpolation=cv2.INTER_AREA))


def encode_image(image: Image.Image, image_format: str = "PNG", **options: Any) -> bytes:
    """Return the content of an image file. `options` are those of `Image.save`."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()
