"""Image sources: the paths, PIL images, arrays and tensors that public functions accept."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from physpatch.errors import UserError
from physpatch.formatting import decode_filename
from physpatch.io.color_management import convert_to_srgb
from physpatch.io.files import (
    VIDEO_SUFFIXES,
    PathLike,
    compute_file_digest,
    require_existing_path,
    resolve_path,
)
from physpatch.io.torch_datasets import SampleLabel, is_torch_dataset, iter_samples

CHANNEL_COUNTS = 1, 3, 4  # Greyscale, RGB and RGBA.
RANGE_TOLERANCE = 1e-3  # Rounding error may take a float image this far outside [0, 1].
MAX_NORMALIZED_VALUE = 5  # A larger maximum suggests a scale of 0 to 255 instead.


@dataclass(frozen=True, eq=False)
class InMemoryImage:
    """An image that was passed as an object. It is hashed and compared by identity.

    Like a `Path`, it has a `name`, `stem` and `suffix`, from which results are named.

    Attributes:
        image: An upright 8-bit sRGB copy of the input, in RGB or RGBA mode.
        index: The position of the image in its argument.
        description: The name of the image in messages.
        label: Its class index or class name in a torch dataset, if it has one.
    """

    image: Image.Image = field(repr=False)
    index: int = 0
    description: str = "<in-memory image>"
    label: SampleLabel = None

    suffix: ClassVar[str] = ".png"

    @property
    def stem(self) -> str:
        return f"{self.index:04}"

    @property
    def name(self) -> str:
        return self.stem + self.suffix

    def __str__(self) -> str:
        return self.description


class SupportsArray(Protocol):
    """A NumPy array or a tensor. The protocol avoids importing torch for an annotation."""

    def __array__(self) -> Any: ...


class SupportsIndexing(Protocol):
    """A map-style torch `Dataset`, which is not an `Iterable`."""

    def __getitem__(self, index: Any, /) -> Any: ...


ImageSource = Path | InMemoryImage
SourceLike = PathLike | InMemoryImage
ImageInput = SourceLike | Image.Image | SupportsArray
ImageInputs = ImageInput | Iterable[ImageInput] | SupportsIndexing


def resolve_sources(values: ImageInputs, keyword: str) -> list[ImageSource]:
    """Return a public function's argument as a list of paths or of in-memory images.

    Paths are not checked for existence. A list that is already resolved is returned unchanged.

    Args:
        values: A path, PIL image, array or tensor, or an iterable of them. Tensors are
            `(C, H, W)` and arrays `(H, W, C)`, with an optional batch dimension. Their values
            are uint8, or floats in [0, 1]. A torch `Dataset` or `DataLoader` is read once, and
            its images keep their labels.
        keyword: The name of the argument, for messages.
    """
    sources: list[ImageSource] = []
    # Each image is converted as it is read, so that only its 8-bit pixels are retained.
    inputs = _flatten_inputs(values, keyword)
    first_inputs = list(islice(inputs, 2))
    for index, (value, label) in enumerate(chain(first_inputs, inputs)):
        if isinstance(value, Image.Image):
            subscript = f"[{index}]" if len(first_inputs) > 1 else ""
            description = f"<in-memory {keyword}{subscript}>"
            image = _normalize_image(value, description)
            sources.append(InMemoryImage(image, index, description, label))
        else:
            sources.append(value)
    if len({isinstance(source, Path) for source in sources}) > 1:
        raise UserError(f"{keyword} mixes paths and in-memory images.\nPass only one of the two.")
    return sources


def resolve_source(value: ImageInput, keyword: str) -> ImageSource:
    """Return an argument that must be exactly one path or image. See `resolve_sources`."""
    sources = resolve_sources(value, keyword)
    if len(sources) != 1:
        raise UserError(f"{keyword} contains {len(sources)} images.\nPass exactly one.")
    return sources[0]


def _flatten_inputs(
    value: object, keyword: str
) -> Iterator[tuple[ImageSource | Image.Image, SampleLabel]]:
    """Yield each path or image in `value` with its label, unpacking batches and iterables."""
    if isinstance(value, str | os.PathLike):
        yield Path(value), None
    elif isinstance(value, InMemoryImage | Image.Image):
        yield value, None
    elif is_torch_dataset(value):
        for sample, label in iter_samples(value, keyword):
            for image, _ in _flatten_inputs(sample, keyword):
                yield image, label
    elif hasattr(value, "__array__"):
        for image in _convert_array(value, keyword):
            yield image, None
    elif isinstance(value, Iterable):
        for element in value:
            yield from _flatten_inputs(element, keyword)
    else:
        raise UserError(
            f"{keyword} contains a value of type {type(value).__name__}, which is not an image.\n"
            "Pass a path, a PIL image, an array, a tensor, a Dataset or a DataLoader."
        )


def _convert_array(array: Any, keyword: str) -> list[Image.Image]:
    """Return the images in an array or tensor: several if it has four dimensions, else one."""
    is_tensor = hasattr(array, "detach")
    if is_tensor:
        array = array.detach().cpu()
        if array.is_floating_point() and array.element_size() < 4:  # NumPy has no bfloat16.
            array = array.float()
    pixels = np.asarray(array)
    batch = pixels if pixels.ndim == 4 else [pixels]
    return [_convert_pixels(image_pixels, is_tensor, keyword) for image_pixels in batch]


def _convert_pixels(pixels: NDArray[Any], is_tensor: bool, keyword: str) -> Image.Image:
    # A tensor is channels-first and an array is channels-last, unless only the other layout fits.
    if pixels.ndim == 3 and len(pixels) in CHANNEL_COUNTS:
        is_channels_first = is_tensor or pixels.shape[2] > max(CHANNEL_COUNTS)
        if is_channels_first:
            pixels = np.moveaxis(pixels, 0, 2)
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNEL_COUNTS)
    if not (has_image_shape and pixels.size):
        raise UserError(
            f"{keyword} has shape {pixels.shape}, which is not that of an image.\n"
            "Pass (C, H, W) tensors or (H, W, C) arrays with 1, 3 or 4 channels."
        )
    if pixels.dtype != np.uint8:
        minimum, maximum = pixels.min(), pixels.max()
        if not -RANGE_TOLERANCE <= minimum <= maximum <= 1 + RANGE_TOLERANCE:
            hint = "Pass uint8 values, or floats from 0 to 1 before any normalisation."
            if minimum < -RANGE_TOLERANCE or maximum < MAX_NORMALIZED_VALUE:
                hint += " These look normalised: remove Normalize from the dataset's transform."
            raise UserError(
                f"{keyword} has {pixels.dtype} values from {minimum:.3g} to {maximum:.3g}.\n{hint}"
            )
        pixels = (255.0 * pixels).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _normalize_image(image: Image.Image, description: str) -> Image.Image:
    """Return the pixels that `read_image` would return for `image` saved as a PNG file."""
    if image.mode == "CMYK":  # PNG has no CMYK mode.
        image = image.convert("RGB")
    return convert_to_srgb(ImageOps.exif_transpose(image), description)


def require_existing_sources(sources: SourceLike | Iterable[SourceLike]) -> list[ImageSource]:
    """Return one source or several as a non-empty list, after checking that each path exists."""
    if isinstance(sources, str | os.PathLike | InMemoryImage):
        sources = [sources]
    existing_sources: list[ImageSource] = [
        source if isinstance(source, InMemoryImage) else require_existing_path(source)
        for source in sources
    ]
    if not existing_sources:
        raise UserError("No images were specified.\nSpecify at least one file or directory.")
    return existing_sources


def is_video(source: ImageSource) -> TypeGuard[Path]:
    """Return whether `source` is a path with a video suffix."""
    return source.suffix.lower() in VIDEO_SUFFIXES


def canonicalize_source(source: ImageSource) -> ImageSource:
    """Return a value that is equal for all references to the same file or in-memory image."""
    return resolve_path(source) if isinstance(source, Path) else source


def compute_source_digest(source: ImageSource) -> str:
    """Return the hexadecimal SHA-256 of a file's bytes, or of an in-memory image's pixels."""
    if isinstance(source, Path):
        return compute_file_digest(source)
    header = f"{source.image.mode} {source.image.size}".encode()
    return hashlib.sha256(header + source.image.tobytes()).hexdigest()


def make_unique_names(sources: Sequence[ImageSource]) -> list[str]:
    """Return each source's name with the fewest parent directories that make all names unique.

    Every name has the same depth, so that results do not reveal more of a path than necessary.
    """
    all_parts = [_split_path(source) for source in sources]
    depth = 1
    while len({parts[-depth:] for parts in all_parts}) < len(set(all_parts)):
        depth += 1
    return [decode_filename("/".join(parts[-depth:])) for parts in all_parts]


def _split_path(source: ImageSource) -> tuple[str, ...]:
    """Return the components of the absolute path, without the root."""
    if isinstance(source, InMemoryImage):
        return (source.name,)
    return Path(os.path.normpath(source.absolute())).parts[1:]
