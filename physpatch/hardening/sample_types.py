"""Editing the image in a training sample, whatever its container, type, layout and dtype."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors

from physpatch.errors import UserError
from physpatch.io.torch_datasets import IMAGE_KEYS, is_image, is_image_list

RANGE_TOLERANCE = 1e-3  # Resampling can push a float image slightly outside [0, 1].
MAX_CHANNEL_COUNT = 4
WHITE_LEVELS = {torch.uint8: 255, torch.uint16: 65535, torch.int16: 32767}
ARRAY_MODES = "L", "LA", "RGB", "RGBA", "F", "I;16"  # An array of these converts back losslessly.

# It modifies a `(C, H, W)` tensor in place, given the value of white in its dtype.
PixelEdit = Callable[[Tensor, float], None]


def edit_sample(sample: Any, edit_pixels: PixelEdit) -> Any:
    """Return a copy of `sample` with each image edited. Labels, masks and boxes are shared.

    Args:
        sample: An image, a batch, a list of images, a tuple that starts with one of those, or a
            mapping with one of those under a key in `IMAGE_KEYS`.
    """
    if isinstance(sample, Mapping):
        key = _find_image_key(sample)
        return {**sample, key: edit_sample(sample[key], edit_pixels)}
    if isinstance(sample, list) and is_image_list(sample):
        return [edit_sample(image, edit_pixels) for image in sample]
    if isinstance(sample, tuple | list) and sample:
        fields = [edit_sample(sample[0], edit_pixels), *sample[1:]]
        return getattr(sample, "_make", type(sample))(fields)  # A named tuple has `_make`.
    if isinstance(sample, Image.Image):
        return _edit_pil_image(sample, edit_pixels)
    if isinstance(sample, np.ndarray):
        return _edit_array(sample, edit_pixels)
    if isinstance(sample, tv_tensors.Mask | tv_tensors.BoundingBoxes):
        return sample
    if isinstance(sample, Tensor):
        pixels = sample.as_subclass(Tensor).detach().clone()
        _edit_tensor(pixels, edit_pixels)
        is_subclass = isinstance(sample, tv_tensors.TVTensor)
        return tv_tensors.wrap(pixels, like=sample) if is_subclass else pixels
    raise UserError(
        f"RandomSticker got a sample of type {type(sample).__name__}.\n"
        "Pass a PIL image, an array, a tensor, or a tuple or dict that contains one."
    )


def _find_image_key(sample: Mapping[Any, Any]) -> Any:
    named_keys = [key for key in IMAGE_KEYS if key in sample]
    image_keys = [
        key
        for key, value in sample.items()
        if isinstance(value, Image.Image | tv_tensors.Image)
        or (is_image(value) and getattr(value, "ndim", 0) > 2)
    ]
    if not (named_keys or image_keys):
        raise UserError(
            f"RandomSticker got a sample with the keys {list(sample)}.\n"
            "Put the image under the key 'image'."
        )
    return (named_keys or image_keys)[0]


def _edit_pil_image(image: Image.Image, edit_pixels: PixelEdit) -> Image.Image:
    """Preserve the mode if it is one of `ARRAY_MODES`. Any other becomes the nearest of them."""
    if image.mode.startswith("I"):  # Pillow opens some 16-bit files with 32-bit samples.
        pixels = _edit_array(np.asarray(image).astype(np.uint16), edit_pixels)
        return Image.fromarray(pixels.astype(np.int32) if image.mode == "I" else pixels)
    if image.mode not in ARRAY_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return Image.fromarray(_edit_array(np.asarray(image), edit_pixels))


def _edit_array(array: Any, edit_pixels: PixelEdit) -> Any:
    """Edit an `(H, W)`, `(H, W, C)` or `(B, H, W, C)` array, or one with its channels first."""
    result = array.copy()
    pixels = torch.from_numpy(result)
    has_channels_last = pixels.ndim > 2 and pixels.shape[-1] <= MAX_CHANNEL_COUNT
    _edit_tensor(pixels.movedim(-1, -3) if has_channels_last else pixels, edit_pixels)
    return result


def _edit_tensor(pixels: Tensor, edit_pixels: PixelEdit) -> None:
    """Edit each image of an `(H, W)` or `(..., C, H, W)` tensor in place."""
    if pixels.ndim > 3:
        for image in pixels:
            _edit_tensor(image, edit_pixels)
        return
    image = pixels[None] if pixels.ndim == 2 else pixels
    has_valid_dtype = image.is_floating_point() or image.dtype in WHITE_LEVELS
    if image.ndim != 3 or len(image) > MAX_CHANNEL_COUNT or not has_valid_dtype:
        raise UserError(
            f"RandomSticker got {image.dtype} of shape {tuple(pixels.shape)}.\n"
            "Pass (C, H, W) tensors or (H, W, C) arrays of floats, uint8 or uint16."
        )
    if image.is_floating_point():
        minimum, maximum = map(float, image[:3].aminmax())
        if not -RANGE_TOLERANCE <= minimum <= maximum <= 1 + RANGE_TOLERANCE:
            raise UserError(
                f"RandomSticker needs floats from 0 to 1, but got values from {minimum:.3g} to "
                f"{maximum:.3g}.\nApply it before Normalize."
            )
    edit_pixels(image, WHITE_LEVELS.get(image.dtype, 1))
