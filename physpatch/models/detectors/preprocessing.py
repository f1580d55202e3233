"""A detector's resizing, which never crops and may depend on the photo's aspect ratio."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from physpatch.config import ResizeMode
from physpatch.errors import UserError, format_option
from physpatch.models.preprocessing import PixelBox, Preprocessing, Size

# This is the 8-bit level with which YOLO runtimes pad.
LETTERBOX_GRAY_LEVEL = 114


@dataclass(frozen=True)
class DetectorPreprocessing(Preprocessing):
    """Resizes the entire photo, so a box has the same relative coordinates in both images.

    In the mode "pad", the photo is resized to fit inside `size`, and `Detector` adds the letterbox.

    Attributes:
        antialias: False by default, because most detectors' runtimes do not antialias.
        size_function: Maps a photo's size to its input size. If it is set, `size` is the input
            size of a square photo.
        centers_image: If False, the image is at the top left of the letterbox.
        stride: If set, the letterbox is padded only to a multiple of it.
        padded_size: The size to which the network zero-pads its normalised input, at the right
            and the bottom.
    """

    mode: ResizeMode = "stretch"
    antialias: bool = False
    size_function: Callable[[Size], Size] | None = field(default=None, repr=False, compare=False)
    centers_image: bool = field(default=True, repr=False)
    stride: int | None = field(default=None, repr=False)
    padded_size: Size | None = field(default=None, repr=False)
    requires_full_resolution = True

    @property
    def has_crop(self) -> bool:
        return False

    def with_mode(self, mode: ResizeMode | None) -> "DetectorPreprocessing":
        if mode == "crop":
            raise UserError(
                f"{format_option('resize', mode)} is not supported for a detector, whose input is "
                "the entire photo.\n"
                f"Use {format_option('resize', 'stretch')} or {format_option('resize', 'pad')}."
            )
        return self if mode is None else replace(self, mode=mode, size_function=None, stride=None)

    def with_crop_pct(self, crop_pct: float | None) -> "DetectorPreprocessing":
        if crop_pct is not None:
            raise UserError(
                f"{format_option('crop_pct', crop_pct)} is not supported for a detector, whose "
                f"input is the entire photo.\nOmit {format_option('crop_pct')}."
            )
        return self

    def describe_resize(self) -> str:
        size = _format_size(self.size)
        if self.mode == "pad":
            if self.stride:
                size += f" or less, in multiples of {self.stride}"
            position = "centred" if self.centers_image else "top left"
            resize = f"letterbox to {size}, {position} on grey {LETTERBOX_GRAY_LEVEL}"
        elif self.size_function:
            resize = f"resize with the aspect ratio kept, a square to {size}"
        else:
            resize = f"stretch to {size}"
        interpolation = self.resample.name.lower()
        if self.antialias:
            interpolation += ", antialiased"
        description = f"{resize} ({interpolation})"
        if self.padded_size:
            description += f", pad to {_format_size(self.padded_size)}"
        return description

    def get_input_size(self, photo_size: Size) -> Size:
        if self.mode != "pad":
            return self.size_function(photo_size) if self.size_function else self.size
        scale = min(self.size[0] / photo_size[0], self.size[1] / photo_size[1])
        width, height = (max(self.rounding(side * scale), 1) for side in photo_size)
        return width, height

    def get_canvas_size(self, photo_size: Size) -> Size:
        canvas_size, _ = self.compute_letterbox(self.get_input_size(photo_size))
        return canvas_size

    def get_canvas_offset(self, photo_size: Size) -> Size:
        _, offset = self.compute_letterbox(self.get_input_size(photo_size))
        return offset

    def compute_letterbox(self, image_size: Size) -> tuple[Size, Size]:
        """Return the canvas size for a resized image, and its top left corner in the canvas."""
        if self.mode != "pad":
            return image_size, (0, 0)
        pad_width = self.size[0] - image_size[0]
        pad_height = self.size[1] - image_size[1]
        if self.stride:
            pad_width %= self.stride
            pad_height %= self.stride
        offset = (pad_width // 2, pad_height // 2) if self.centers_image else (0, 0)
        return (image_size[0] + pad_width, image_size[1] + pad_height), offset

    def collate_images(self, images: list[Tensor]) -> list[Tensor]:
        """Return the `(3, H, W)` images as a list, because their sizes may differ."""
        return images

    def compute_resize_geometry(self, photo_size: Size) -> tuple[Size, Size]:
        return self.get_input_size(photo_size), (0, 0)

    def transform_image(
        self, photo: Image.Image, box: PixelBox | None = None, full_size: Size | None = None
    ) -> Image.Image:
        pixels = np.array(photo.crop(box))
        size = self.get_input_size(full_size or photo.size)
        is_bilinear = self.resample == Image.Resampling.BILINEAR
        if not self.antialias:
            # PyTorch rounds differently from OpenCV, which changes a YOLO's scores by up to 0.03.
            interpolation = cv2.INTER_LINEAR if is_bilinear else cv2.INTER_CUBIC
            return Image.fromarray(cv2.resize(pixels, size, interpolation=interpolation))
        batch = torch.from_numpy(pixels).permute(2, 0, 1)[None]
        mode = "bilinear" if is_bilinear else "bicubic"
        resized = F.interpolate(batch, size[::-1], mode=mode, antialias=True)
        return Image.fromarray(resized[0].permute(1, 2, 0).numpy())


def _format_size(size: Size) -> str:
    width, height = size
    return f"{height}x{width}"
