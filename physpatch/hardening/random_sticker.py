"""A torchvision transform that composites optimised patches onto training images."""

import math
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from kornia.color import rgb_to_grayscale
from torch import Tensor, nn

from physpatch.config import FIXED_BACKGROUND_RANGES
from physpatch.eot.batch_eot import BatchEOT
from physpatch.eot.geometry import compute_max_extent
from physpatch.errors import UserError, format_option
from physpatch.hardening.sample_types import edit_sample
from physpatch.io.artwork import read_artwork
from physpatch.io.files import PathLike
from physpatch.io.records import load_audit, load_run
from physpatch.schemas.audits import AUDIT_FILENAME, Audit
from physpatch.schemas.runs import Run

PatchSource = PathLike | Run | Audit
PatchSources = PatchSource | Iterable[PatchSource]

MAX_PATCH_WIDTH_PX = 384
MAX_WINDOW_PX = 512  # A larger window is rendered at this size, and then upscaled.
WINDOW_MARGIN = 1.1
CENTER_RANGE = 0.25, 0.75  # in fractions of the image
MAX_SEED = 2**62
# These factors widen a run's `scale` range, because robustness at one size does not generalise.
SCALE_FACTORS = 0.8, 1.3


class _StickerRenderer:
    """Renders one run's patch, or its artwork, in a square window around the sticker.

    The cost is then independent of the image's size.

    Attributes:
        window_scale: The window's side, as a fraction of the image's short side.
    """

    def __init__(self, run: Run) -> None:
        self._patch, self._artwork = (
            read_artwork(file).cut_out().resize_to_width(MAX_PATCH_WIDTH_PX)
            for file in (run.patch, run.artwork)
        )
        scale = np.minimum(np.multiply(run.settings.transforms.scale, SCALE_FACTORS), 1)
        ranges = run.settings.transforms.model_copy(update={"scale": tuple(scale)})
        self.window_scale = WINDOW_MARGIN * compute_max_extent(ranges, self._patch.aspect)
        window_ranges = {"scale": tuple(scale / self.window_scale), "region": (0.5,) * 4}
        self._eot = BatchEOT(ranges.model_copy(update=FIXED_BACKGROUND_RANGES | window_ranges))

    def render_window(self, side_px: int, use_artwork: bool, generator: torch.Generator) -> Tensor:
        """Return a random view as `(4, side_px, side_px)` RGBA with premultiplied alpha."""
        rgba = (self._artwork if use_artwork else self._patch).to_rgba()
        black = torch.zeros(1, 3, *[min(side_px, MAX_WINDOW_PX)] * 2)
        views = self._eot.sample_views(rgba, black, generator)
        on_black = self._eot.render_views(rgba, black, views)
        on_white = self._eot.render_views(rgba, 1 - black, views)
        alpha = 1 - (on_white - on_black).amax(1, keepdim=True)
        return F.interpolate(torch.cat([on_black, alpha], 1), side_px, mode="bilinear")[0]


class RandomSticker(nn.Module):
    """Occlusion augmentation: a torchvision transform that adds a saved patch, or its artwork.

    It takes an unnormalised PIL image, array, tensor or batch, or a tuple or dict that contains
    one. The result has the same type, and a fourth channel is unchanged. Like torchvision's
    transforms, it draws from torch's global generator. `PatchAdversary` hardens a model far more.

    Args:
        stickers: Runs or audits, whose patches are sampled uniformly.
        p: The probability of modifying an image.
        artwork: The probability that a modified image gets the artwork instead of the patch.

    Example:
        >>> transforms.Compose([physpatch.RandomSticker("audits/v1"), transforms.ToTensor()])
    """

    def __init__(self, stickers: PatchSources, p: float = 0.5, artwork: float = 0.3) -> None:
        super().__init__()
        for keyword, probability in ("p", p), ("artwork", artwork):
            if not 0 <= probability <= 1:
                raise UserError(
                    f"{format_option(keyword, probability)} is out of range.\n"
                    "Use a probability from 0 to 1."
                )
        self.p = p
        self.artwork = artwork
        self._renderers = [_StickerRenderer(run) for run in _load_runs(stickers)]

    def forward(self, sample: Any, *targets: Any) -> Any:
        """Return the sample, followed by any `targets`, which are passed through unchanged."""
        if self.p:
            sample = edit_sample(sample, self._edit_randomly)
        return (sample, *targets) if targets else sample

    def apply_patch(self, sample: Any, generator: torch.Generator, *, use_artwork: bool) -> Any:
        """Return `sample` with a random run's patch, or its artwork, in a random view."""
        return edit_sample(sample, partial(self._composite_sticker, generator, use_artwork))

    def _edit_randomly(self, pixels: Tensor, white_level: float) -> None:
        if torch.rand(()) < self.p:
            generator = torch.Generator().manual_seed(int(torch.randint(MAX_SEED, ())))
            use_artwork = bool(torch.rand(()) < self.artwork)
            self._composite_sticker(generator, use_artwork, pixels, white_level)

    def _composite_sticker(
        self, generator: torch.Generator, use_artwork: bool, pixels: Tensor, white_level: float
    ) -> None:
        """Modify the colour channels of `(C, H, W)` `pixels` in place."""
        renderer = self._renderers[
            int(torch.randint(len(self._renderers), (), generator=generator))
        ]
        channel_count, height, width = pixels.shape
        side_px = max(math.ceil(renderer.window_scale * min(height, width)), 2)
        layer = renderer.render_window(side_px, use_artwork, generator)
        center_y, center_x = torch.empty(2).uniform_(*CENTER_RANGE, generator=generator).tolist()
        top, left = round(center_y * height - side_px / 2), round(center_x * width - side_px / 2)

        colors, alpha = layer[:, max(-top, 0) : height - top, max(-left, 0) : width - left].split(
            [3, 1]
        )
        if channel_count < 3:
            colors = rgb_to_grayscale(colors)
        window = pixels[: len(colors), max(top, 0) : top + side_px, max(left, 0) : left + side_px]
        colors, alpha = colors.to(pixels.device), alpha.to(pixels.device)
        blended = (white_level * colors + (1 - alpha) * window.float()).clamp(0, white_level)
        blended = blended if pixels.is_floating_point() else blended.round()
        window.copy_(torch.where(alpha > 0, blended.to(window.dtype), window))


def _load_runs(sources: PatchSources) -> list[Run]:
    """Return the runs in `sources`, with each audit replaced by the runs of its objects."""
    if isinstance(sources, str | os.PathLike | Run | Audit):
        sources = [sources]
    runs = []
    for source in sources:
        if isinstance(source, Run):
            runs.append(source)
        elif isinstance(source, Audit) or _is_audit_path(Path(source)):
            audit = load_audit(source)
            runs += [load_run(audit.folder / result.run) for result in audit.objects if result.run]
        else:
            runs.append(load_run(source))
    if not runs:
        raise UserError(
            f"{format_option('stickers')} contains no patch.\n"
            "Pass a run, or an audit with at least one audited object."
        )
    return runs


def _is_audit_path(path: Path) -> bool:
    return path.name == AUDIT_FILENAME or (path / AUDIT_FILENAME).exists()
