"""EOT on a batch of image tensors, with one view of each image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from physpatch.config import TransformRanges
from physpatch.eot.frames import FrameGeometry
from physpatch.eot.params import map_draws_to_params, sample_draws
from physpatch.eot.renderer import PatchRenderer, ViewTensors
from physpatch.eot.surfaces import Surface
from physpatch.imaging.artwork import MIN_HEIGHT_PX
from physpatch.models.preprocessing import Preprocessing
from physpatch.schemas.profiles import PrinterProfile
from physpatch.transfer import upload_tensors

MIN_ALPHA = 1e-4  # This is the smallest divisor for undoing premultiplied alpha.


class BatchEOT(nn.Module):
    """Samples views and renders them in separate calls, so that patches can share their views.

    It does not validate its inputs. `images` are `(B, 3, H, W)`, and `patches` are
    `(1 or B, 3 or 4, h, w)` on the same device. Both are in [0, 1].
    """

    def __init__(
        self,
        ranges: TransformRanges,
        profile: PrinterProfile | None = None,
        surface: Surface | None = None,
    ) -> None:
        super().__init__()
        self.ranges = ranges
        self._renderer = PatchRenderer(ranges, profile, surface)

    def sample_views(
        self, patches: Tensor, images: Tensor, generator: torch.Generator | None
    ) -> ViewTensors:
        """Return one view of each image, for any patches of the same size as `patches`."""
        geometry = _create_identity_geometry(images, len(images))
        # Reduced precision would round the pixel coordinates.
        with torch.autocast(images.device.type, enabled=False):
            draws = sample_draws(len(images), generator)
            params = map_draws_to_params(
                draws, self.ranges, torch.arange(len(images)), geometry.photo_sizes
            )
            patch_size = self._compute_render_size(patches, images)
            views = self._renderer.prepare_views(params, geometry, patch_size)
            return upload_tensors(views, images.device)

    def render_views(self, patches: Tensor, images: Tensor, views: ViewTensors) -> Tensor:
        """Return the patched images, with the dtype of `images`, differentiable in `patches`."""
        if self._renderer.noise_table.device != images.device:
            with torch.inference_mode(False):  # Autograd cannot use an inference tensor later.
                self._renderer.to(images.device)
        with torch.autocast(images.device.type, enabled=False):
            rgba = _resize_to_rgba(patches, self._compute_render_size(patches, images))
            rendered: Tensor = self._renderer(rgba, images.permute(0, 2, 3, 1), views)
        return rendered.to(images.dtype)

    def render_random_views(
        self, patches: Tensor, images: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        return self.render_views(patches, images, self.sample_views(patches, images, generator))

    def _compute_render_size(self, patches: Tensor, images: Tensor) -> tuple[int, int]:
        """Return the patches' height and width, limited to the detail that can reach the images."""
        _, _, height, width = patches.shape
        max_width = self._renderer.compute_render_width(_create_identity_geometry(images, 1))
        if width <= max_width:
            return height, width
        return max(round(height * max_width / width), MIN_HEIGHT_PX), max_width


def _create_identity_geometry(images: Tensor, count: int) -> FrameGeometry:
    size = images.shape[3], images.shape[2]
    return FrameGeometry.from_sizes([size] * count, Preprocessing(size, size))


def _resize_to_rgba(patches: Tensor, size: tuple[int, int]) -> Tensor:
    """Return RGBA `patches` in at least float32, with the height and width `size`."""
    rgba = patches.to(torch.promote_types(patches.dtype, torch.float32))
    if rgba.shape[1] == 3:
        rgba = F.pad(rgba, (0, 0, 0, 0, 0, 1), value=1)
    if rgba.shape[2:] == size:
        return rgba
    # Premultiplied alpha stops the colours of transparent pixels from bleeding in.
    premultiplied = torch.cat([rgba[:, :3] * rgba[:, 3:], rgba[:, 3:]], 1)
    resized = F.interpolate(premultiplied, size, mode="bilinear", antialias=True)
    colors, alpha = resized.split([3, 1], 1)
    return torch.cat([colors / alpha.clamp_min(MIN_ALPHA), alpha], 1)
