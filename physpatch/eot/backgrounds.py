"""The photos of the object, on which a patch is rendered."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from physpatch.config import Region
from physpatch.eot.frames import FrameGeometry
from physpatch.imaging.hashing import compute_thumbnail_hash
from physpatch.models.preprocessing import Preprocessing, Size
from physpatch.schemas.migrations import is_placement_renderable
from physpatch.schemas.records import Annotation, BoxSource, PhotoFingerprint, Placement

STORED_OVERSAMPLING = 2  # A photo at twice the model's resolution stays sharp under zoom.
MISSING_BOX = (math.nan, math.nan, math.nan, math.nan)


class BackgroundInfo(NamedTuple):
    """What sampling a view needs to know about a `Background`, without its pixels."""

    size: Size
    box: Region | None
    label: int | None
    placement: Placement | None = None
    shows_sticker: bool = False
    can_mirror: bool = False


@dataclass(frozen=True)
class Background:
    """One photo of the object.

    Attributes:
        photo: The RGB photo, without inpainting.
        placement: The pose of a marker or sticker in the photo, which the patch must occlude.
        fingerprint: Identifies the source file, if it shows the sticker of an earlier round.
        held_out: Whether the photo is in the test split, which the optimiser never reads.
        inpainted_photo: The photo with its marker inpainted, for classifying the object.
        box: The object's box, in fractions of the photo.
        annotations: The photo's entries in `--boxes`, one of which becomes `box`.
        source_hash: The thumbnail hash from before the photo was downscaled.
        is_correct: Whether the model classifies the unpatched photo correctly.
        is_infeasible: Whether no patch succeeds on the photo, so that the optimiser skips it.
        can_mirror: Whether a horizontal flip leaves the model's prediction unchanged.
        label: The photo's own class, if it is from a dataset of several classes.
    """

    name: str
    photo: Image.Image
    placement: Placement | None = None
    fingerprint: PhotoFingerprint | None = None
    held_out: bool = False
    inpainted_photo: Image.Image | None = None
    box: Region | None = None
    box_source: BoxSource | None = None
    annotations: tuple[Annotation, ...] = ()
    source_hash: str | None = None
    is_correct: bool | None = None
    is_infeasible: bool = False
    can_mirror: bool = False
    label: int | None = None

    @property
    def info(self) -> BackgroundInfo:
        return BackgroundInfo(
            size=self.photo.size,
            box=self.box,
            label=self.label,
            placement=self.placement,
            shows_sticker=bool(self.fingerprint),
            can_mirror=self.can_mirror,
        )

    @property
    def is_renderable(self) -> bool:
        return is_placement_renderable(self.placement)

    @property
    def thumbnail_hash(self) -> str:
        return self.source_hash or compute_thumbnail_hash(self.photo)

    @property
    def content_checksum(self) -> int:
        """A 32-bit pseudo-random key that depends only on the photo's content."""
        return zlib.crc32(self.thumbnail_hash.encode())


def sort_by_content(backgrounds: Sequence[Background]) -> list[int]:
    """Return the indices in a pseudo-random order that ignores file names and input order."""
    keys = [background.content_checksum for background in backgrounds]
    return sorted(range(len(backgrounds)), key=keys.__getitem__)


def compute_stored_short_side(preprocessings: Sequence[Preprocessing]) -> int:
    """Return the short side, in pixels, to which a photo can be downscaled for these models."""
    return STORED_OVERSAMPLING * max(
        min(preprocessing.resize_size) for preprocessing in preprocessings
    )


class BackgroundSet:
    """The metadata of `N` backgrounds as tensors, and access to their pixels.

    Args:
        read_background: Returns the background at an index.
        renderable_indices: The indices that views are drawn from, in a pseudo-random order.
        is_streamed: Whether photos are read for each batch of views, instead of all at once.

    Attributes:
        sizes: `(N, 2)` widths and heights, in pixels.
        boxes: `(N, 4)` object boxes in fractions of each photo, or NaN for a photo with none.
        labels: `(N,)` class indices, or None if the photos show one object.
        can_mirror: `(N,)` booleans.
    """

    def __init__(
        self,
        infos: Sequence[BackgroundInfo],
        read_background: Callable[[int], Background],
        renderable_indices: Sequence[int],
        *,
        is_streamed: bool,
    ) -> None:
        self.infos = infos
        self._read_background = read_background
        self.renderable_indices = list(renderable_indices)
        self.is_streamed = is_streamed
        self.sizes = torch.tensor([info.size for info in infos], dtype=torch.float32)
        self.boxes = torch.tensor([info.box or MISSING_BOX for info in infos])
        labels = [info.label for info in infos]
        self.labels = None if None in labels else torch.tensor(labels)
        self.can_mirror = torch.tensor([info.can_mirror for info in infos])
        self._geometries: dict[Preprocessing, FrameGeometry] = {}

    @classmethod
    def from_backgrounds(cls, backgrounds: Sequence[Background]) -> "BackgroundSet":
        """Return the set of in-memory `backgrounds`, rendered in `sort_by_content` order."""
        backgrounds = list(backgrounds)
        return cls(
            [background.info for background in backgrounds],
            backgrounds.__getitem__,
            [index for index in sort_by_content(backgrounds) if backgrounds[index].is_renderable],
            is_streamed=False,
        )

    def __len__(self) -> int:
        return len(self.infos)

    def __getitem__(self, index: int) -> Background:
        return self._read_background(index)

    def read_pixels(self, indices: Sequence[int]) -> Tensor:
        """Return `(B, H, W, 3)` uint8 photos, padded at the right and the bottom."""
        width, height = self.sizes[list(indices)].amax(0).long().tolist()
        pixels = np.zeros((len(indices), height, width, 3), np.uint8)
        for padded, index in zip(pixels, indices, strict=True):
            photo = self[index].photo
            padded[: photo.height, : photo.width] = photo
        return torch.from_numpy(pixels)

    def get_geometry(self, preprocessing: Preprocessing) -> FrameGeometry:
        if preprocessing not in self._geometries:
            sizes = [info.size for info in self.infos]
            self._geometries[preprocessing] = FrameGeometry.from_sizes(sizes, preprocessing)
        return self._geometries[preprocessing]
