"""Reading the images and labels of a torch `Dataset` or `DataLoader`, one sample at a time."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Real
from typing import Any

from PIL import Image

from physpatch.errors import UserError

SampleLabel = int | str | None  # A class index or a class name.

IMAGE_KEYS = "image", "images", "img", "pixel_values"
LABEL_KEYS = "label", "labels", "target"


def is_torch_dataset(value: object) -> bool:
    """Return whether `value` is a `Dataset` or a `DataLoader`, without importing torch."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(value, data.Dataset | data.DataLoader)


def iter_samples(dataset: Any, keyword: str) -> Iterator[tuple[Any, SampleLabel]]:
    """Yield each image of a `Dataset` or `DataLoader` with its label.

    A sample is an image, a tuple that starts with an image and its label, or a mapping with one of
    `IMAGE_KEYS`. An annotation that is not a class, such as boxes, gives the label None.

    Args:
        keyword: The name of the argument, for messages.
    """
    if isinstance(dataset, Iterable):
        elements = iter(dataset)
    elif isinstance(dataset, Sized):
        elements = (dataset[index] for index in range(len(dataset)))  # type: ignore[index]
    else:
        raise UserError(f"{keyword} is a Dataset with no length.\nDefine __len__ or __iter__.")
    for element in elements:
        yield from _unpack_element(element, keyword)


def _unpack_element(element: Any, keyword: str) -> Iterator[tuple[Any, SampleLabel]]:
    """Yield the samples in one sample, one collated batch or one list of samples."""
    images: Any = element
    labels: Any = None
    if isinstance(element, Mapping):
        images = next((element[key] for key in IMAGE_KEYS if key in element), None)
        labels = next((element[key] for key in LABEL_KEYS if key in element), None)
    elif isinstance(element, tuple | list) and element:
        if is_image_list(element) and isinstance(element, list):
            images = element
        elif is_image(element[0]) or is_image_list(element[0]):
            images = element[0]
            labels = element[1] if len(element) > 1 else None
        else:
            for sample in element:
                yield from _unpack_element(sample, keyword)
            return

    if is_image_list(images) or getattr(images, "ndim", None) == 4:
        has_labels = isinstance(labels, tuple | list) or getattr(labels, "ndim", 0) > 0
        for index, image in enumerate(images):
            is_labelled = has_labels and len(labels) == len(images)
            yield image, _parse_label(labels[index]) if is_labelled else None
    elif is_image(images):
        yield images, _parse_label(labels)
    else:
        raise UserError(
            f"{keyword} has a sample of type {type(element).__name__} that contains no image.\n"
            "Return an image, an (image, label) pair, or a dict with the keys image and label."
        )


def is_image(value: object) -> bool:
    """Return whether `value` is a PIL image, or an array or tensor of one image or more."""
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def is_image_list(values: object) -> bool:
    """Return whether `values` is an uncollated batch, each of whose elements is one image."""
    return (
        isinstance(values, tuple | list)
        and len(values) > 0
        and all(is_image(value) and getattr(value, "ndim", 3) < 4 for value in values)
    )


def _parse_label(label: Any) -> SampleLabel:
    if hasattr(label, "reshape") and len(label.reshape(-1)) == 1:
        label = label.item()
    if isinstance(label, Real) and float(label).is_integer():
        return int(float(label))
    return label if isinstance(label, str) else None
