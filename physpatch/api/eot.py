"""`EOT`: expectation over transformation, as a module on the caller's own tensors."""

from typing import Any

import torch
from torch import Tensor

from physpatch.config import DEFAULT_SIZE, Preset, TransformRanges, build_transform_ranges
from physpatch.eot.batch_eot import BatchEOT
from physpatch.eot.printer import compute_profiled_ranges
from physpatch.eot.surfaces import create_surface
from physpatch.errors import UserError
from physpatch.imaging.validation import validate_image_or_batch, validate_images
from physpatch.io.files import PathLike
from physpatch.io.records import load_profile
from physpatch.models.preprocessing import DEFAULT_INPUT_SIZE
from physpatch.schemas.profiles import PrinterProfile
from physpatch.units import parse_size_mm


class EOT(BatchEOT):
    """Renders a patch onto each image, with a random print, pose, lighting and camera.

    This is the renderer of `optimize`. It has no parameters, and follows its inputs' device.

    Args:
        profile: A printer profile from `calibrate`, which replaces the generic printer.
        wrap: The diameter of an upright cylinder under the patch, such as "80mm".
        size: The printed width, which matters only with `wrap`.
        preset: "paper" varies only the scale, the position and the brightness.
        ranges: Fields of `physpatch.config.TransformRanges`, such as `scale=(0.2, 0.3)`.

    Example:
        >>> eot = physpatch.EOT(scale=(0.2, 0.3))
        >>> logits = model(eot(patch, images))
    """

    def __init__(
        self,
        *,
        profile: PathLike | PrinterProfile | None = None,
        wrap: str | float | None = None,
        size: str | float = DEFAULT_SIZE,
        preset: Preset = "default",
        **ranges: Any,
    ) -> None:
        printer_profile = None if profile is None else load_profile(profile)
        if printer_profile:
            ranges = compute_profiled_ranges(printer_profile, DEFAULT_INPUT_SIZE[0]) | ranges
        wrap_mm = None if wrap is None else parse_size_mm(wrap, "wrap")
        surface = create_surface(parse_size_mm(size, "size"), wrap_mm)
        super().__init__(build_transform_ranges(preset, ranges), printer_profile, surface)

    def forward(
        self, patch: Tensor, images: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return one random view of each image, with the shape, dtype and device of `images`.

        Args:
            patch: `(3 or 4, h, w)` RGB or RGBA in [0, 1], or `(B, 3 or 4, h, w)` with one patch
                for each image. The result is differentiable in it.
            images: `(B, 3, H, W)` in [0, 1].
            generator: The source of the views. The default is torch's global generator.
        """
        validate_images(images, "images")
        return self.render_random_views(_validate_patches(patch, images), images, generator)

    def __repr__(self) -> str:
        defaults = TransformRanges()
        changed_ranges = [
            f"{name}={bounds}"
            for name, bounds in self.ranges
            if name == "scale" or bounds != getattr(defaults, name)
        ]
        return f"EOT({', '.join(changed_ranges)})"


def _validate_patches(patch: Tensor, images: Tensor) -> Tensor:
    """Return `patch` as `(1 or B, 3 or 4, h, w)` on the device of `images`."""
    patches = validate_image_or_batch(patch, "patch", (3, 4))
    if len(patches) not in (1, len(images)):
        raise UserError(
            f"patch has shape {tuple(patch.shape)}, but there are {len(images)} images.\n"
            "Pass one patch, or one for each image."
        )
    return patches.to(images.device)
