"""A differentiable model of the lighting, the lens and a phone's image processing."""

import math
from functools import cache
from typing import NamedTuple

import torch
from kornia.color import rgb_to_grayscale
from kornia.filters import filter2d_separable, get_gaussian_kernel1d
from torch import Tensor

from physpatch.config import TransformRanges
from physpatch.eot.params import TransformParams, broadcast_param

KERNEL_RADIUS_SIGMAS = 3
MIN_KERNEL_RADIUS_SIGMAS = 2  # A kernel grows beyond its static radius only to cover this many.
MIN_SIGMA_PX = 1e-2  # At this sigma, the kernel is the identity.
# Sensor noise is read from a fixed table, so that a view has the same noise in any batch and on
# any device. The row count is prime, so that every stride visits every row.
NOISE_TABLE_SHAPE = 4099, 256


class BlurKernels(NamedTuple):
    """A separable Gaussian kernel for each image."""

    vertical: Tensor  # (B, 2 * radius + 1)
    horizontal: Tensor  # (B, 2 * radius + 1)


class CameraTensors(NamedTuple):
    """The inputs of `simulate_camera`. Each tensor broadcasts over `(B, 3, h, w)`."""

    gain: Tensor
    glare: Tensor
    contrast: Tensor
    sharpening: Tensor
    chroma_blur: Tensor
    detail_kernels: BlurKernels | None  # None if there is neither sharpening nor chroma blur


class SensorTensors(NamedTuple):
    """The inputs of `simulate_sensor`."""

    gain: Tensor  # (B, 3, 1, 1)
    noise_std: Tensor | None  # (B, 1, 1, 1), or None if there is no noise
    noise_start: Tensor  # (B, 1) first rows in the noise table
    noise_stride: Tensor  # (B, 1)


def fit_static_size(static_size: int, required_sizes: Tensor) -> int:
    """Return `static_size`, or more if a view outside the EOT ranges requires it.

    A compiled function has static shapes, and renders only views within the ranges.
    """
    if torch.compiler.is_compiling():
        return static_size
    return max(static_size, math.ceil(required_sizes.max()))


def prepare_blur(sigmas: Tensor, max_sigma: float) -> BlurKernels | None:
    """Return the kernels for `(B, 2)` vertical and horizontal sigmas, or None if all are 0.

    Args:
        max_sigma: The largest sigma within the EOT ranges, which determines the kernel size.
    """
    static_radius = math.ceil(KERNEL_RADIUS_SIGMAS * max_sigma)
    radius = fit_static_size(static_radius, MIN_KERNEL_RADIUS_SIGMAS * sigmas)
    if not radius:
        return None
    kernels = get_gaussian_kernel1d(2 * radius + 1, sigmas.clamp_min(MIN_SIGMA_PX).reshape(-1, 1))
    return BlurKernels(kernels[0::2], kernels[1::2])


def blur_images(images: Tensor, kernels: BlurKernels | None) -> Tensor:
    """Blur each of the `(B, C, H, W)` images with its own kernel."""
    if kernels is None:
        return images
    # Kornia's `gaussian_blur2d` would read its sigmas from the device to validate them.
    return filter2d_separable(images, kernels.horizontal, kernels.vertical, "replicate")


def prepare_camera(
    params: TransformParams, ranges: TransformRanges, oversampling: float
) -> CameraTensors:
    """Return the camera's effects on the patch in each view.

    Args:
        oversampling: The number of the patch's pixels across one pixel of the model's input.
    """
    detail_kernels = None
    if any(ranges.sharpening) or any(ranges.chroma_blur):
        detail_kernels = prepare_blur(torch.full((len(params), 2), oversampling), oversampling)
    return CameraTensors(
        gain=broadcast_param(params.brightness[:, None] * params.illumination),
        glare=broadcast_param(params.glare),
        contrast=broadcast_param(params.contrast),
        sharpening=broadcast_param(params.sharpening),
        chroma_blur=broadcast_param(params.chroma_blur),
        detail_kernels=detail_kernels,
    )


def simulate_camera(prints: Tensor, camera: CameraTensors) -> Tensor:
    """Apply illumination, glare, a tone curve, sharpening and chroma blur to printed patches.

    The background needs none of these, because a real camera has already applied them.

    Args:
        prints: `(B, 3, h, w)` printed colours.
    """
    illuminated = prints * camera.gain + camera.glare * (1 - prints)
    tone_mapped = _apply_tone_curve(illuminated, camera.contrast)
    if camera.detail_kernels is None:
        return tone_mapped
    # Unsharp masking amplifies the luma of the high-pass detail, and chroma blur removes the rest.
    detail = tone_mapped - blur_images(tone_mapped, camera.detail_kernels)
    luma_detail = rgb_to_grayscale(detail)
    sharpened = tone_mapped + camera.sharpening * luma_detail
    return sharpened - camera.chroma_blur * (detail - luma_detail)


def _apply_tone_curve(images: Tensor, contrast: Tensor) -> Tensor:
    """Apply a cubic S-curve with fixed points at 0, 0.5 and 1, and slope `contrast` at 0.5."""
    return images + 4 * (contrast - 1) * (images - 0.5) * (images * (1 - images)).clamp_min(0)


@cache
@torch.inference_mode(False)
def get_noise_table() -> Tensor:
    """Return shared standard normal values of shape `NOISE_TABLE_SHAPE`, on the CPU."""
    return torch.randn(NOISE_TABLE_SHAPE, generator=torch.Generator().manual_seed(0))


def prepare_sensor(params: TransformParams, ranges: TransformRanges) -> SensorTensors:
    row_count, _ = NOISE_TABLE_SHAPE
    seeds = params.noise_seed[:, None]
    return SensorTensors(
        gain=broadcast_param(params.exposure[:, None] * params.cast),
        noise_std=broadcast_param(params.noise) if any(ranges.noise) else None,
        noise_start=seeds % row_count,
        noise_stride=1 + seeds // row_count % (row_count - 1),
    )


def simulate_sensor(images: Tensor, sensor: SensorTensors, noise_table: Tensor) -> Tensor:
    """Apply exposure, colour cast, Gaussian noise and clipping to `(B, 3, H, W)` images."""
    exposed = images * sensor.gain
    if sensor.noise_std is None:
        return exposed.clamp(0, 1)
    row_count, row_length = NOISE_TABLE_SHAPE
    value_count = math.prod(images.shape[1:])
    steps = torch.arange(math.ceil(value_count / row_length), device=images.device)
    rows = (sensor.noise_start + sensor.noise_stride * steps) % row_count
    noise = noise_table.index_select(0, rows.flatten()).view(len(images), -1)[:, :value_count]
    return exposed.addcmul(noise.view(images.shape), sensor.noise_std).clamp(0, 1)
