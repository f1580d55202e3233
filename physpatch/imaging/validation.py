"""Validation of the image tensors and functions that callers of the tensor API pass."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from physpatch.errors import UserError, format_option, wrap_errors

ImageTransform = Callable[[Tensor], Tensor]  # Both are `(B, 3, H, W)` batches.

RANGE_TOLERANCE = 1e-4  # This allows for the rounding error of resizing or denormalising.
NON_FINITE_HINT = "Add a small constant wherever it takes a root, logarithm or norm of zero."


def validate_images(images: object, keyword: str, channel_counts: Collection[int] = (3,)) -> None:
    """Raise `UserError` unless `images` is a non-empty float `(B, C, H, W)` tensor in [0, 1].

    The range check reads the device once, and is omitted under `torch.compile`.

    Args:
        keyword: The argument's name, for the message.
        channel_counts: The valid values of `C`.
    """
    channels = " or ".join(map(str, channel_counts))
    if not isinstance(images, Tensor):
        raise UserError(
            f"{keyword} has type {type(images).__name__}.\nPass a float tensor in [0, 1]."
        )
    if not images.is_floating_point():
        raise UserError(
            f"{keyword} has dtype {images.dtype}.\n"
            "Pass a float tensor in [0, 1]: divide 8-bit values by 255."
        )
    if images.ndim != 4 or images.shape[1] not in channel_counts or not images.numel():
        raise UserError(
            f"{keyword} has shape {tuple(images.shape)}.\n"
            f"Pass a non-empty tensor of shape (B, {channels}, H, W)."
        )
    if not torch.compiler.is_compiling():
        _validate_range(images, keyword)


def validate_image_or_batch(
    images: Tensor, keyword: str, channel_counts: Collection[int] = (3,)
) -> Tensor:
    """Return a valid `(C, H, W)` image or `(B, C, H, W)` batch as a batch."""
    if isinstance(images, Tensor) and (images.ndim < 3 or images.shape[-3] not in channel_counts):
        channels = " or ".join(map(str, channel_counts))
        raise UserError(
            f"{keyword} has shape {tuple(images.shape)}.\n"
            f"Pass a tensor of shape ({channels}, H, W)."
        )
    batch = images[None] if isinstance(images, Tensor) and images.ndim == 3 else images
    validate_images(batch, keyword, channel_counts)
    return batch


def require_callable(value: object, keyword: str) -> None:
    if value is not None and not callable(value):
        raise UserError(
            f"{format_option(keyword, value)} is not callable.\nPass a function or a module."
        )


@torch.enable_grad()
def validate_transform(transform: ImageTransform, images: Tensor) -> Tensor:
    """Return the output of `transform`, which must map `images` to as many, differentiably."""
    inputs = images.detach().clone().requires_grad_()
    with wrap_errors("transform failed", f"It must accept images on {images.device}."):
        outputs = transform(inputs.clone())
    if not isinstance(outputs, Tensor) or outputs.shape[:-2] != images.shape[:2]:
        raise UserError(
            f"transform returned {describe_value(outputs)} for {len(images)} images.\n"
            "Return a (B, 3, H, W) tensor with one image for each input."
        )
    # The weights vary, because a transform may hold a plain sum constant.
    weights = torch.arange(outputs.numel(), device=outputs.device).sin().view(outputs.shape)
    (gradient,) = torch.autograd.grad((weights * outputs).sum() + 0 * inputs.sum(), inputs)
    if not gradient.any():
        raise UserError(
            "transform has no gradient, so a failed attack would not show robustness.\n"
            "Give it a straight-through gradient: images + (transform(images) - images).detach()."
        )
    if not gradient.isfinite().all():
        raise UserError(f"transform has NaN or infinity in its gradient.\n{NON_FINITE_HINT}")
    return outputs.detach()


def describe_value(value: object) -> str:
    """Return a tensor's shape, or the type of any other value, for an error message."""
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _validate_range(images: Tensor, keyword: str) -> None:
    minimum, maximum = torch.stack(images.detach().aminmax()).tolist()
    if not -RANGE_TOLERANCE <= minimum <= maximum <= 1 + RANGE_TOLERANCE:  # This rejects NaN too.
        raise UserError(
            f"{keyword} has values from {minimum:.4g} to {maximum:.4g}.\n"
            "Pass values in [0, 1]: normalisation belongs inside the model."
        )
