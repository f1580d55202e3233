"""`optimize_patch`: optimise and score an adversarial patch, from tensors to a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from physpatch.api.patch_result import PatchResult
from physpatch.config import DEFAULT_OPTIMIZATION, Region
from physpatch.eot.backgrounds import Background, compute_stored_short_side
from physpatch.errors import UserError
from physpatch.evaluation.markers import ObjectPhotos
from physpatch.imaging.artwork import Artwork
from physpatch.imaging.conversion import downscale_image, to_image
from physpatch.imaging.hashing import compute_thumbnail_hash
from physpatch.imaging.validation import (
    ImageTransform,
    require_callable,
    validate_image_or_batch,
    validate_images,
)
from physpatch.io.artwork import read_artwork
from physpatch.io.files import PathLike
from physpatch.io.global_state import isolate_global_state
from physpatch.io.sources import resolve_source
from physpatch.models.ensemble import Ensemble
from physpatch.models.loading import ModelArgument, ModelOptions, load_ensemble, pop_model_options
from physpatch.patch.methods import PatchMethod
from physpatch.patch.scheduling import run_job
from physpatch.rng import preserve_rng_state
from physpatch.runs.create import prepare_run, score_patch, validate_run_inputs
from physpatch.runs.hooks import (
    CallbackDriver,
    OptimizerState,
    PatchLayout,
    validate_loss,
    wrap_transform,
)
from physpatch.runs.options import PatchOptions

TRANSFORM_CHECK_IMAGE_COUNT = 2
CUSTOM_TRANSFORM_NOTE = (
    "The patch was optimised and scored through a custom transform, which a saved run does not "
    "store: `score`, `evaluate` and `refine` do not apply it."
)


@isolate_global_state
def optimize_patch(
    model: ModelArgument,
    backgrounds: Tensor | Sequence[Tensor],
    artwork: Tensor,
    label: str | int | Tensor | None = None,
    target: str | int | Tensor | None = None,
    *,
    mask: Tensor | None = None,
    boxes: Tensor | None = None,
    transform: ImageTransform | None = None,
    loss: Callable[[Tensor], Tensor] | None = None,
    callback: Callable[[OptimizerState], object] | None = None,
    prior: PathLike | None = DEFAULT_OPTIMIZATION.prior,
    **options: Any,
) -> PatchResult:
    """Return the patch closest to `artwork` that reaches the target success rate under EOT.

    This is `optimize` without files. All images are float tensors in [0, 1].

    Args:
        model: A module from `(B, 3, H, W)` RGB in [0, 1] to logits, which is not modified, or
            anything else that `load_model` accepts or returns. A module runs at the size of
            `backgrounds` unless `input_size` is set. Any other model applies its own resize and
            crop to them.
        backgrounds: `(N, 3, H, W)` photos of the object, or a list of `(3, H, W)` photos.
        artwork: `(3 or 4, h, w)`. An alpha channel is the patch's shape.
        label: The true class. The default is the prediction for the majority of the photos.
        target: The target class. The default is an untargeted attack.
        mask: `(1, h, w)`, with 1 where the artwork may be perturbed.
        boxes: `(N, 4)` left, top, right and bottom of the object, as fractions of each photo. The
            default is a detector's detections, or an estimate from a classifier's gradients.
        transform: A differentiable function of each rendered `(B, 3, H, W)` batch, in both
            optimisation and scoring. Its output is clipped to [0, 1].
        loss: A function from the patch, with the shape of `artwork`, to a scalar. It is added to
            the attack loss, which is in logits.
        callback: Receives an `OptimizerState` after each gradient step.
        prior: The diffusion model, or None for no prior.
        options: The other keywords of `optimize`, such as `scale`, `success`, `likeness`,
            `max_seconds` and `seed`, and those of `load_model`.

    Example:
        >>> result = physpatch.optimize_patch(model, backgrounds, artwork, label=850, target=187)
        >>> result.patch, result.success_rate, result.save("runs/teddy")
    """
    model_options = pop_model_options(options) | ModelOptions(model=model)
    patch_options = PatchOptions.from_keywords(prior=prior, **options)
    for keyword, hook in ("transform", transform), ("loss", loss), ("callback", callback):
        require_callable(hook, keyword)
    images = _validate_backgrounds(backgrounds)
    parsed_artwork = _parse_artwork(artwork, mask)
    patch_options.validate_widths(parsed_artwork)
    layout = PatchLayout(channel_count=artwork.shape[-3], has_batch_axis=artwork.ndim == 4)

    ensemble = _load_model(model_options, images)
    inputs = patch_options.build_inputs(
        _create_photos(images, boxes, ensemble),
        parsed_artwork,
        ensemble,
        label=_parse_class(label, "label"),
        target=_parse_class(target, "target"),
        is_masked=mask is not None,
        directory=Path(),
    )
    validate_run_inputs(inputs, ensemble)

    # The seed also determines the draws of a random transform or loss.
    with (
        preserve_rng_state(patch_options.optimization.seed % 2**32),
        torch.autocast(ensemble.device.type, enabled=False),
    ):
        if transform is not None:
            photos = [background.photo for background in inputs.backgrounds[:1]]
            (image,) = ensemble.preprocessing.preprocess_photos(photos)
            batch = image.expand(TRANSFORM_CHECK_IMAGE_COUNT, -1, -1, -1).to(ensemble.device)
            notes = [*inputs.notes, CUSTOM_TRANSFORM_NOTE]
            inputs = replace(inputs, transform=wrap_transform(transform, batch), notes=notes)
        if loss is not None:
            validate_loss(loss, layout.to_tensor(parsed_artwork).to(ensemble.device))
        method = replace(
            PatchMethod.from_settings(patch_options.optimization, ensemble.device),
            custom_loss=None if loss is None else lambda patch: loss(layout.to_tensor(patch)),
            max_width_px=parsed_artwork.size[1],
        )
        prepared = prepare_run(inputs, ensemble, method)
        outcome = run_job(prepared.optimize_patch(CallbackDriver(callback, layout)))
        # The scored patch is the one that `save` writes, with 8-bit values.
        patch = read_artwork(resolve_source(to_image(outcome.result.patch.to_rgba()), "artwork"))
        scored_patch = score_patch(prepared, outcome, patch)
    return PatchResult(layout.to_tensor(patch).to(artwork), scored_patch)


def _validate_backgrounds(backgrounds: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Return each photo as a `(3, H, W)` tensor."""
    if not isinstance(backgrounds, list | tuple) or not backgrounds:
        validate_images(backgrounds, "backgrounds")
        return list(backgrounds)
    return [
        image
        for index, item in enumerate(backgrounds)
        for image in validate_image_or_batch(item, f"backgrounds[{index}]")
    ]


def _parse_artwork(artwork: Tensor, mask: Tensor | None) -> Artwork:
    batch = validate_image_or_batch(artwork, "artwork", (3, 4))
    if len(batch) != 1:
        raise UserError(f"artwork has shape {tuple(artwork.shape)}.\nPass one image.")
    source = resolve_source(to_image(batch.float()), "artwork")
    if mask is None:
        return read_artwork(source)
    height, width = artwork.shape[-2:]
    if (
        not isinstance(mask, Tensor)
        or mask.shape[-2:] != (height, width)
        or mask.numel() != height * width
    ):
        actual = f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else "no shape"
        raise UserError(f"mask has {actual}.\nPass a tensor of shape (1, {height}, {width}).")
    mask = mask.reshape(1, 1, height, width).float()
    validate_images(mask, "mask", (1,))
    return read_artwork(source, resolve_source(to_image(mask), "mask"))


def _parse_class(value: str | int | Tensor | None, keyword: str) -> str | int | None:
    """Return a class name or index. A tensor may repeat one index for each photo."""
    if not isinstance(value, Tensor):
        return value
    indices = value.unique().tolist()
    if len(indices) != 1 or value.is_floating_point():
        raise UserError(
            f"{keyword} has the values {indices}.\nPass one class index: a patch is for one object."
        )
    return int(indices[0])


def _load_model(options: ModelOptions, images: Sequence[Tensor]) -> Ensemble:
    """Load the model on the caller's device, and by default at the size of `images`."""
    model = options.get("model")
    if isinstance(model, Ensemble):
        return load_ensemble(**options)
    device = images[0].device
    if isinstance(model, nn.Module):
        device = next(model.parameters(), images[0]).device if device.type == "cpu" else device
    if isinstance(model, nn.Module) or device.type != "cpu":
        options = ModelOptions(device=str(device)) | options
    sizes = {(image.shape[1], image.shape[2]) for image in images}
    default_size = sizes.pop() if len(sizes) == 1 else None
    ensemble = load_ensemble(default_size, **options)
    is_default_used = (
        ensemble.task != "detect" and ensemble.preprocessing.size[::-1] == default_size
    )
    if is_default_used and not options.get("input_size"):  # A saved run must record that size.
        ensemble.options["input_size"] = default_size
    return ensemble


def _create_photos(images: Sequence[Tensor], boxes: Tensor | None, model: Ensemble) -> ObjectPhotos:
    short_side_px = compute_stored_short_side(model.preprocessings)
    regions = [None] * len(images) if boxes is None else _parse_boxes(boxes, len(images))
    backgrounds = []
    for index, (image, box) in enumerate(zip(images, regions, strict=True)):
        photo = to_image(image.float())
        backgrounds.append(
            Background(
                f"backgrounds[{index}]",
                downscale_image(photo, short_side_px),
                box=box,
                box_source="given" if box else None,
                source_hash=compute_thumbnail_hash(photo),
            )
        )
    return ObjectPhotos(backgrounds, markers=[], unmarked_names=[])


def _parse_boxes(boxes: Tensor, photo_count: int) -> list[Region]:
    boxes = torch.as_tensor(boxes).cpu()
    if boxes.shape != (photo_count, 4):
        raise UserError(
            f"boxes has shape {tuple(boxes.shape)}.\nPass a tensor of shape ({photo_count}, 4)."
        )
    regions = [(left, top, right, bottom) for left, top, right, bottom in boxes.tolist()]
    for left, top, right, bottom in regions:
        if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
            raise UserError(
                f"boxes contains ({left:g}, {top:g}, {right:g}, {bottom:g}).\n"
                "Pass left, top, right and bottom as fractions of the photo, from 0 to 1."
            )
    return regions
