"""A differentiable perceptual distance, made of SSIM and the CIE94 colour difference."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from kornia.color import rgb_to_linear_rgb
from torch import Tensor

# Maps a `(1, 3, h, w)` image to its scalar distance from a reference, which is 0 at the reference.
Distance = Callable[[Tensor], Tensor]

# These are scikit-image's defaults, which follow Wang et al. (2004).
SSIM_WINDOW_PX = 7
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2

# Under an arithmetic mean, the optimiser draws the target in one region and leaves the rest
# unmodified. A power mean of the errors of `REGION_PX` squares is dominated by the worst ones.
ERROR_EXPONENT = 8
REGION_PX = 3
ERROR_OFFSET = 1e-3  # prevents the powers from underflowing at the reference
MIN_ERROR_DIVISOR = 0.05  # keeps the error finite at an SSIM of -1

# The rows of the sRGB matrix are divided by the D65 white point.
LINEAR_RGB_TO_XYZ = (
    (0.433946, 0.376214, 0.189825),
    (0.212671, 0.715160, 0.072169),
    (0.017757, 0.109469, 0.872705),
)
XYZ_ROOTS_TO_LAB = (0.0, 116, 0), (500, -500, 0), (0, 200, -200)
# Below this limit, CIELAB replaces the cube root by its tangent.
LAB_LINEAR_LIMIT = (6 / 29) ** 3
LAB_LINEAR_SLOPE = (29 / 6) ** 2 / 3
LAB_LINEAR_OFFSET = 4 / 29

# CIE94 tolerates larger errors in vivid colours, and larger errors in chroma than in hue.
CIE94_K1 = 0.045
CIE94_K2 = 0.015

COLOR_ERROR_WEIGHT = 0.01  # on the mean colour difference
COLOR_CAST_WEIGHT = 0.003  # on the square of that mean
SPECKLE_WEIGHT = 0.0005  # on the mean squared error in a* and b*


class PerceptualDistance:
    """A power mean of the local structural dissimilarity, plus a colour difference.

    Both terms are needed, because an optimiser easily finds visible changes that one ignores.

    Args:
        reference: The `(1, 3, h, w)` RGB image in [0, 1] to measure the distance from.
    """

    def __init__(self, reference: Tensor) -> None:
        self._reference = reference
        self._rgb_to_xyz = torch.tensor(LINEAR_RGB_TO_XYZ, device=reference.device)
        self._xyz_to_lab = torch.tensor(XYZ_ROOTS_TO_LAB, device=reference.device)
        self._reference_lab = self._convert_to_lab(reference)
        self._chroma = self._reference_lab[:, 1:].norm(dim=1)
        self._hue_direction = F.normalize(self._reference_lab[:, 1:], dim=1)

    def __call__(self, image: Tensor) -> Tensor:
        return self._compute_structure_loss(image) + self._compute_color_loss(image)

    def _compute_structure_loss(self, image: Tensor) -> Tensor:
        ssim = compute_ssim_map(image, self._reference).mean(1, keepdim=True)
        # 1 - SSIM alone saturates, so that a region that is already unrecognisable could change
        # further at no cost. The divisor is 1 at the reference.
        errors = (1 - ssim) / ((1 + ssim) / 2).clamp_min(MIN_ERROR_DIVISOR)
        powers = (compute_local_mean(errors, REGION_PX) + ERROR_OFFSET) ** ERROR_EXPONENT
        loss: Tensor = powers.mean() ** (1 / ERROR_EXPONENT) - ERROR_OFFSET
        return loss

    def _convert_to_lab(self, image: Tensor) -> Tensor:
        """Return CIELAB with L* raised by 16. Kornia's version uploads constants in each call."""
        xyz = self._rgb_to_xyz.to(image) @ rgb_to_linear_rgb(image).flatten(2)
        linear_roots = LAB_LINEAR_SLOPE * xyz + LAB_LINEAR_OFFSET
        cube_roots = xyz.clamp_min(LAB_LINEAR_LIMIT) ** (1 / 3)
        roots = torch.where(xyz > LAB_LINEAR_LIMIT, cube_roots, linear_roots)
        return (self._xyz_to_lab.to(image) @ roots).view(image.shape)

    def _compute_color_loss(self, image: Tensor) -> Tensor:
        lab_error = self._convert_to_lab(image.clamp(0, 1)) - self._reference_lab
        squared_ab_error = lab_error[:, 1:].square().sum(1)
        squared_chroma_error = (lab_error[:, 1:] * self._hue_direction).sum(1).square()
        squared_cie94 = (
            lab_error[:, 0].square()
            + squared_chroma_error / (1 + CIE94_K1 * self._chroma).square()
            + (squared_ab_error - squared_chroma_error) / (1 + CIE94_K2 * self._chroma).square()
        )
        # The pseudo-Huber penalty favours sparse changes, so most of the image stays unmodified.
        # The squared term prevents those changes from becoming a few saturated speckles.
        mean_error = ((squared_cie94 + 1).sqrt() - 1).mean()
        mean_loss = (COLOR_ERROR_WEIGHT + COLOR_CAST_WEIGHT * mean_error) * mean_error
        loss: Tensor = mean_loss + SPECKLE_WEIGHT * squared_ab_error.mean()
        return loss


class MeanPerceptualDistance(PerceptualDistance):
    """Uses 1 minus the mean SSIM, which gives a stronger attack if only that is constrained."""

    def _compute_structure_loss(self, image: Tensor) -> Tensor:
        return 1 - compute_ssim_map(image, self._reference).mean()


def compute_ssim_map(first: Tensor, second: Tensor) -> Tensor:
    """Return the `(B, C, H, W)` SSIM of two image batches in [0, 1], over uniform windows.

    The images are padded by replication. Without padding, border pixels would lie in fewer
    windows, and the optimiser would concentrate the perturbation there.
    """
    first_mean = compute_local_mean(first)
    second_mean = compute_local_mean(second)
    mean_product = first_mean * second_mean
    squared_means = first_mean.square() + second_mean.square()
    covariance = compute_local_mean(first * second) - mean_product
    variance_sum = compute_local_mean(first.square() + second.square()) - squared_means
    luminance = (2 * mean_product + SSIM_C1) / (squared_means + SSIM_C1)
    return luminance * (2 * covariance + SSIM_C2) / (variance_sum + SSIM_C2)


def compute_local_mean(images: Tensor, window_px: int = SSIM_WINDOW_PX) -> Tensor:
    """Return `(B, C, H, W)` `images` after a box filter whose side `window_px` is odd."""
    padded = F.pad(images, [window_px // 2] * 4, "replicate")
    return F.avg_pool2d(padded, window_px, stride=1)


def compute_local_variance(images: Tensor) -> Tensor:
    """Return the `(B, 1, H, W)` variance in SSIM's windows, averaged over the channels."""
    variance = compute_local_mean(images.square()) - compute_local_mean(images).square()
    return variance.mean(1, keepdim=True).clamp_min(0)
