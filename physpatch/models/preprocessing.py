"""A model's preprocessing: resize and crop, normalisation, and the input tensor layout.

`Preprocessing` turns a photo into an RGB image in [0, 1], the domain in which attacks operate.
`InputAdapter` then applies `Normalization` and `InputLayout` inside the network, so that no attack
can mistake normalised values for pixels.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import torch
from kornia.color import rgb_to_grayscale
from PIL import Image
from torch import Tensor, nn

from physpatch.config import ResizeMode
from physpatch.device import get_constant
from physpatch.errors import UserError
from physpatch.imaging.conversion import to_tensor
from physpatch.models.outputs import extract_tensor
from physpatch.units import NORMALIZATION_PRESETS, Interpolation, NormalizationStatistics

Size = tuple[int, int]  # Width and height, as in Pillow.
PixelBox = tuple[float, float, float, float]  # Left, top, right and bottom.
# A `(B, 3, H, W)` tensor, or a list of `(3, H, W)` tensors if the model accepts varying sizes.
Images = Any

DEFAULT_INPUT_SIZE = 224, 224
LUMA_WEIGHTS = 0.299, 0.587, 0.114  # ITU-R BT.601


@dataclass(frozen=True)
class Preprocessing:
    """Resizes a photo to `resize_size`, and centre-crops the result to `size`.

    Attributes:
        size: The model's input size.
        resize_size: The target size of the resize.
        mode: "crop" scales the photo to cover `resize_size`, "pad" scales it to fit inside, and
            "stretch" ignores its aspect ratio.
        resample: The resize filter.
        pad_color: The RGB fill for mode "pad".
        rounding: Rounds the crop offset, which torchvision and transformers do differently.
        requires_full_resolution: If False, a photo may be decoded at a reduced resolution.
    """

    size: Size
    resize_size: Size
    mode: ResizeMode = "crop"
    resample: Image.Resampling = Image.Resampling.BILINEAR
    pad_color: tuple[int, ...] = field(default=(0, 0, 0), repr=False)
    rounding: Callable[[float], int] = field(default=round, repr=False)
    requires_full_resolution: ClassVar[bool] = False

    @property
    def has_crop(self) -> bool:
        return self.mode == "crop" or self.resize_size != self.size

    def with_mode(self, mode: ResizeMode | None) -> "Preprocessing":
        """Return a copy that resizes directly to the input size with `mode`."""
        return self if mode is None else replace(self, mode=mode, resize_size=self.size)

    def with_size(self, size: Size | None) -> "Preprocessing":
        """Return a copy with the input size `size` and the same crop ratio."""
        if size is None or size == self.size:
            return self
        resize_width = size[0] * self.resize_size[0] // self.size[0]
        resize_height = size[1] * self.resize_size[1] // self.size[1]
        return replace(self, size=size, resize_size=(resize_width, resize_height))

    def with_crop_pct(self, crop_pct: float | None) -> "Preprocessing":
        """Return a copy that resizes to `size / crop_pct`, rounded down as in timm."""
        if crop_pct is None:
            return self
        width, height = self.size
        return replace(self, resize_size=(int(width / crop_pct), int(height / crop_pct)))

    def with_interpolation(self, interpolation: Interpolation | None) -> "Preprocessing":
        if interpolation is None:
            return self
        return replace(self, resample=Image.Resampling[interpolation.upper()])

    def describe_resize(self) -> str:
        """Return the resize and the crop as text. Sizes are height x width."""
        resize_width, resize_height = self.resize_size
        if self.mode == "stretch":
            resize = f"stretch to {resize_height}x{resize_width}"
        elif self.mode == "pad":
            resize = f"fit and pad to {resize_height}x{resize_width}"
        elif resize_width == resize_height:
            resize = f"resize short side to {resize_width}"
        else:
            resize = f"cover {resize_height}x{resize_width}"
        text = f"{resize} ({self.resample.name.lower()})"
        width, height = self.size
        return f"{text}, centre crop {height}x{width}" if self.has_crop else text

    def get_input_size(self, photo_size: Size) -> Size:
        """Return the size of the image that `transform_image` makes from a photo."""
        return self.size

    def get_canvas_size(self, photo_size: Size) -> Size:
        """Return the size of the network's input, which includes any letterbox padding."""
        return self.size

    def get_canvas_offset(self, photo_size: Size) -> Size:
        """Return the position of the image's top left corner in the canvas."""
        return 0, 0

    def compute_resize_geometry(self, photo_size: Size) -> tuple[Size, Size]:
        """Return the size of the resized photo, and the `(left, top)` offset of the crop in it."""
        photo_width, photo_height = photo_size
        width, height = self.resize_size
        if self.mode != "stretch":
            is_photo_wider = photo_width * height > photo_height * width
            # Integer division reproduces torchvision's output size exactly.
            if is_photo_wider == (self.mode == "crop"):
                width = max(height * photo_width // photo_height, 1)
            else:
                height = max(width * photo_height // photo_width, 1)
        left = self.rounding((width - self.size[0]) / 2)
        top = self.rounding((height - self.size[1]) / 2)
        return (width, height), (left, top)

    def transform_image(
        self, photo: Image.Image, box: PixelBox | None = None, full_size: Size | None = None
    ) -> Image.Image:
        """Return `photo` resized and cropped to the model's input size.

        Args:
            photo: An RGB photo, or its mask.
            box: A region to use instead of the whole photo, with the same aspect ratio.
            full_size: The original size of a photo that was decoded at a reduced resolution.
        """
        resized_size, (left, top) = self.compute_resize_geometry(full_size or photo.size)
        image = Image.new(photo.mode, self.size, self.pad_color if photo.mode == "RGB" else 0)
        image.paste(photo.resize(resized_size, self.resample, box), (-left, -top))
        return image

    def collate_images(self, images: list[Tensor]) -> Images:
        """Combine `(3, H, W)` tensors into the batch type that the model accepts."""
        return torch.stack(images)

    def to_batch(self, images: Iterable[Image.Image]) -> Images:
        """Convert outputs of `transform_image` to a batch."""
        return self.collate_images([to_tensor(image)[0].contiguous() for image in images])

    def preprocess_photos(self, photos: Iterable[Image.Image]) -> Images:
        """Resize and crop RGB `photos`, and return them as a batch."""
        return self.to_batch(self.transform_image(photo) for photo in photos)


class Normalization(nn.Module):
    """Standardises RGB images. `mean` and `std` are in the network's channel order."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], bgr: bool = False) -> None:
        super().__init__()
        self.bgr = bgr
        self.statistics = tuple(mean), tuple(std)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).reshape(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).reshape(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return ((images.flip(1) if self.bgr else images) - self.mean) / self.std

    def denormalize(self, values: Tensor) -> Tensor:
        """Return the RGB images for which `forward` returns `values`, on the same device."""
        images = values * self.std.to(values.device) + self.mean.to(values.device)
        return images.flip(1) if self.bgr else images


@dataclass(frozen=True)
class InputLayout:
    """The shape and dtype of the tensor that a network accepts.

    Attributes:
        size: The spatial size, or None if it is dynamic.
        batch_size: The batch size, or None if it is dynamic.
        has_channel_axis: False for greyscale input of shape `(N, H, W)`.
    """

    size: Size | None = None
    channels: int = 3
    channels_last: bool = False
    dtype: torch.dtype = torch.float32
    batch_size: int | None = None
    has_channel_axis: bool = True

    @classmethod
    def from_shape(cls, file: Path, shape: Sequence[object], dtype: torch.dtype) -> "InputLayout":
        """Parse the input `shape` that a model file declares.

        Any dimension that is not a positive integer is dynamic.
        """
        sizes = [size if isinstance(size, int) and size > 0 else None for size in shape]
        # `(3, H, W)` and `(H, W, C)` are single images, not greyscale batches.
        if len(sizes) == 3 and sizes[0] != 3 and sizes[2] not in (1, 3):
            layout = cls.from_shape(file, (sizes[0], 1, *sizes[1:]), dtype)
            return replace(layout, has_channel_axis=False)
        if len(sizes) != 4 or not {sizes[1], sizes[3]} & {1, 3}:
            raise UserError(
                f"{file.name} has input shape {tuple(shape)}, which is not a batch of greyscale or "
                "colour images.\nWrap it in a module, and pass that as file.py:function."
            )
        channels_last = sizes[1] not in (1, 3)
        if channels_last:
            batch_size, height, width, channels = sizes
        else:
            batch_size, channels, height, width = sizes
        return cls(
            size=(width, height) if width and height else None,
            channels=channels or 3,
            channels_last=channels_last,
            dtype=dtype,
            batch_size=batch_size,
        )

    def with_dynamic_batch(self) -> "InputLayout":
        """Return a copy in which a declared batch size of 1 is dynamic.

        Such a network often accepts larger batches. If it does not, probing detects that.
        """
        return replace(self, batch_size=None) if self.batch_size == 1 else self


class InputAdapter(nn.Module):
    """Converts `(B, 3, H, W)` RGB in [0, 1] to the input format of `network`, and runs it."""

    def __init__(
        self, network: nn.Module, normalization: Normalization, layout: InputLayout | None = None
    ) -> None:
        super().__init__()
        self.network = network
        self.normalization = normalization
        self.layout = layout or InputLayout()

    def forward(self, images: Tensor) -> Any:
        layout = self.layout
        if layout.channels == 1:
            images = rgb_to_grayscale(images, get_constant(LUMA_WEIGHTS, images.device))
        inputs = self.normalization(images)[:, : layout.channels]
        if layout.channels_last:
            inputs = inputs.permute(0, 2, 3, 1).contiguous()
        if not layout.has_channel_axis:
            inputs = inputs[:, 0]
        if not layout.dtype.is_floating_point:
            inputs = inputs.round()
        if layout.batch_size:
            return self._run_fixed_batches(inputs, layout.batch_size)
        return self.network(inputs.to(layout.dtype))

    def _run_fixed_batches(self, inputs: Tensor, batch_size: int) -> Tensor:
        outputs = []
        for batch in split_padded_batches(inputs, batch_size):
            output = extract_tensor(self.network(batch.to(self.layout.dtype)))
            # A network may squeeze the batch axis out of its output.
            has_batch_axis = output.shape[:1] == (batch_size,)
            sample_shape = output.shape[1:] if has_batch_axis else output.shape
            outputs.append(output.reshape(batch_size, *sample_shape))
        return torch.cat(outputs)[: len(inputs)]


def split_padded_batches(inputs: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    """Return batches of exactly `batch_size`, padding the last one with repeated samples."""
    sample_count = len(inputs)
    padded_count = sample_count + -sample_count % batch_size
    indices = torch.arange(padded_count, device=inputs.device) % sample_count
    return tuple(inputs[indices].split(batch_size))


def group_images(images: Images) -> list[Tensor]:
    """Return `images` in order as `(B, 3, H, W)` tensors, one for each run of equal sizes."""
    if isinstance(images, Tensor):
        return [images]
    return [torch.stack(list(group)) for _, group in groupby(images, lambda image: image.shape)]


def find_normalization(network: nn.Module) -> Normalization | None:
    """Return the `Normalization` layer of `network`, or None if user code normalises the input."""
    return next((layer for layer in network.modules() if isinstance(layer, Normalization)), None)


def describe_normalization(network: nn.Module) -> str:
    """Return the channel order and normalisation as text.

    They are read from the layers of the built `network`, so the text always matches what runs.
    """
    normalization = find_normalization(network)
    adapters = [layer for layer in network.modules() if isinstance(layer, InputAdapter)]
    if any(adapter.layout.channels == 1 for adapter in adapters):
        channels = "grey"
    else:
        channels = "BGR" if normalization and normalization.bgr else "RGB"
    statistics = normalization.statistics if normalization else NORMALIZATION_PRESETS["none"]
    return f"{channels} {_describe_statistics(statistics)}"


def _describe_statistics(statistics: NormalizationStatistics) -> str:
    mean, std = ([_format_statistic(value) for value in values] for values in statistics)
    if set(mean) == {"0"} and set(std) == {"1"}:
        return "in [0, 1]"
    if set(mean) == {"0"} and set(std) == {_format_statistic(1 / 255)}:
        return "in [0, 255]"
    return f"with mean {' '.join(mean)} and std {' '.join(std)}"


def _format_statistic(value: float) -> str:
    # An image processor's statistics are measured, so they contain rounding errors.
    # Adding zero converts -0.0 to 0.0.
    return f"{round(value, 6) + 0:.4g}"
