"""The optimisation problem: a patch's margins under EOT, and its distance from the artwork."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from physpatch.device import get_inference_batch_size, run_in_batches
from physpatch.diffusion.prior import Prior
from physpatch.eot.params import TransformParams
from physpatch.eot.pipeline import EOTPipeline, ViewBatch, ViewObjects
from physpatch.eot.printer import PrinterModel
from physpatch.errors import UserError
from physpatch.imaging.artwork import Artwork, resize_bicubic
from physpatch.imaging.conversion import to_image
from physpatch.losses.perceptual import Distance, PerceptualDistance
from physpatch.models.base import GradientMode, Model, ModelInputs
from physpatch.models.ensemble import Ensemble
from physpatch.models.gradient_check import GRADIENT_CHECK_IMAGE_COUNT
from physpatch.models.preprocessing import Images, Preprocessing
from physpatch.objectives.base import Objective, compute_margins
from physpatch.optim import compute_gradient
from physpatch.patch.config import RoiConfig
from physpatch.patch.roi import PatchRoi, select_roi
from physpatch.patch.similarity import compute_constrained_ssim, estimate_ssim, measure_similarity

ResultT = TypeVar("ResultT")
PatchLoss = Callable[[Artwork], Tensor]  # This maps a full-resolution patch to a scalar.

MIN_WORKING_WIDTH_PX = 16
MAX_WORKING_WIDTH_PX = 256
CHECK_SEED = 0  # Gradient checks use the same views whatever the run's seed.


def prepare_patch(patch: Artwork, eot: EOTPipeline, model: Ensemble) -> Tensor:
    """Return `patch` cut to its outline, as `(1, 4, h, w)` RGBA at the rendering resolution."""
    width_px = eot.compute_render_width(model.preprocessings)
    return patch.cut_out().resize_to_width(width_px).to_rgba().to(eot.device)


def prepare_model_gradients(artwork: Artwork, eot: EOTPipeline, model: Ensemble) -> Ensemble:
    """Return `model` prepared for gradients, after a gradient check on views of `artwork`.

    Raises:
        UserError: If a member has no usable gradient.
    """
    if model.is_prepared:
        return model
    views = _sample_check_views(eot, GRADIENT_CHECK_IMAGE_COUNT)
    patch_rgba = prepare_patch(artwork, eot, model)
    inputs = eot.render_inputs(patch_rgba, views, model.preprocessings)
    return model.prepare_gradients(inputs)


def map_view_batches(
    evaluate_batch: Callable[[ModelInputs, ViewObjects], ResultT],
    model: Ensemble,
    eot: EOTPipeline,
    patch_rgba: Tensor | None,
    views: TransformParams,
) -> list[ResultT]:
    """Render `views` in batches that fit the device, and return the result for each batch.

    Args:
        evaluate_batch: Receives the model's inputs and the views' objects.
        patch_rgba: The `(1, 4, h, w)` patch, or None for clean views.
    """

    def run_batch(indices: slice) -> ResultT:
        params = views[indices]
        inputs = eot.render_inputs(patch_rgba, params, model.preprocessings)
        return evaluate_batch(inputs, eot.locate_objects(params))

    with torch.no_grad():
        return run_in_batches(run_batch, len(views), get_inference_batch_size(eot.device))


def compute_member_margins(
    model: Ensemble,
    objective: Objective[Any],
    eot: EOTPipeline,
    patch_rgba: Tensor | None,
    views: TransformParams,
    *,
    exact: bool = True,
) -> Tensor:
    """Return the `(models, views)` margins of a patch, on the CPU.

    Args:
        patch_rgba: The `(1, 4, h, w)` patch, or None for clean views.
        exact: Whether to use `predict`. Otherwise the faster `forward` may approximate it.
    """

    def compute_batch_margins(inputs: ModelInputs, objects: ViewObjects) -> Tensor:
        outputs = model.predict(inputs) if exact else model.forward(inputs)
        return compute_margins(objects.bind_objective(objective), outputs)

    return torch.cat(
        map_view_batches(compute_batch_margins, model, eot, patch_rgba, views), 1
    ).cpu()


def compute_view_margins(
    model: Ensemble,
    objective: Objective[Any],
    eot: EOTPipeline,
    patch_rgba: Tensor | None,
    views: TransformParams,
) -> Tensor:
    """Return the `(views,)` exact margins of a patch, each the minimum over the models."""
    return compute_member_margins(model, objective, eot, patch_rgba, views).amin(0)


class PatchProblem:
    """Evaluates patches, which are `(1, 3, h, w)` tensors on `device` at a low resolution.

    Only a patch's difference from `reference` is upscaled, so the artwork keeps its fine detail.

    Args:
        model: An ensemble that is prepared for gradients.
        create_distance: Builds the distance function from the reference image.
        width_px: The working width. The default is the patch's width in the model's input.
        max_width_px: A limit on the working width. Artwork that is narrower is upscaled.
        measure_on_print: Whether similarity is measured after applying the printer profile.
        custom_loss: The user's term of the objective.

    Attributes:
        reference: The artwork at the working resolution.
        mask: `(1, 1, h, w)`, with 1 for the pixels that may change.
    """

    def __init__(
        self,
        artwork: Artwork,
        eot: EOTPipeline,
        model: Ensemble,
        objective: Objective[Any],
        *,
        prior: Prior | None = None,
        create_distance: Callable[[Tensor], Distance] = PerceptualDistance,
        width_px: int | None = None,
        max_width_px: int = MAX_WORKING_WIDTH_PX,
        measure_on_print: bool = False,
        custom_loss: PatchLoss | None = None,
    ) -> None:
        self.device = eot.device
        self._custom_loss = custom_loss
        self.eot = eot
        self.model = model
        self.objective = objective
        self.prior = prior

        if width_px is None:
            apparent_width_px = round(eot.compute_apparent_width(model.preprocessings))
            width_px = max(apparent_width_px, MIN_WORKING_WIDTH_PX)
        width_px = min(width_px, max_width_px, MAX_WORKING_WIDTH_PX)
        working_artwork = artwork.resize_to_width(width_px)
        self.artwork = artwork if artwork.size[1] >= width_px else working_artwork
        render_width_px = max(eot.compute_render_width(model.preprocessings), width_px)
        render_artwork = self.artwork.cut_out().resize_to_width(render_width_px)
        self._render_artwork = render_artwork.to(self.device)

        visibility = working_artwork.mask * working_artwork.alpha
        self.reference = working_artwork.colors.to(self.device)
        # `_visibility` is the fraction of a change to each pixel that is visible in the print.
        self._visibility = visibility.to(self.device)
        self.mask = (self._visibility > 0).float()
        self._printer = eot.renderer.printer if measure_on_print else PrinterModel(None)
        self._distance = create_distance(self._printer.apply_profile(self.reference))
        self._rois: list[PatchRoi] = []

    @property
    def uses_roi(self) -> bool:
        return bool(self._rois)

    def select_rois(self, config: RoiConfig) -> None:
        """Choose, for each model, the ROI forward pass that `forward` may use.

        It is a CPU optimisation, and the user's transform may move the patch out of its window.
        It reuses each clean frame, which would waste the variety of a streamed dataset.
        """
        self._rois = []
        eot = self.eot
        if self.device.type != "cpu" or eot.transform is not None or eot.backgrounds.is_streamed:
            return
        views = _sample_check_views(self.eot, config.view_count)
        for member in self.model.members:
            compute_patch_gradient = partial(self._compute_margin_gradient, member, views)
            roi = select_roi(member, self.eot, self.artwork.aspect, compute_patch_gradient, config)
            if roi is not None:
                self._rois.append(roi)

    def prepare_batch(self, views: TransformParams) -> ViewBatch:
        """Return `views` as `forward` takes them, but still on the CPU."""
        return self.eot.prepare_batch(views, self.model.preprocessings, self._render_artwork.size)

    def render_batch(self, patch: Tensor, batch: ViewBatch) -> dict[Preprocessing, Images]:
        """Return the model's inputs for an uploaded `batch`, differentiable in `patch`."""
        return self.eot.render_batch(self._to_rgba(patch), batch)

    def forward(
        self,
        patch: Tensor,
        batch: ViewBatch,
        gradient_mode: GradientMode = "fast",
        *,
        use_roi: bool = False,
    ) -> list[Any]:
        """Return each model's output on an uploaded `batch`, differentiable in `patch`."""
        inputs = self.render_batch(patch, batch)
        with ExitStack() as stack:
            if use_roi:
                for roi in self._rois:
                    stack.enter_context(roi.restrict_to_views(batch.params))
            return self.model.forward(inputs, gradient_mode)

    def compute_custom_loss(self, patch: Tensor) -> Tensor | float:
        """Return the user's loss for the full-resolution patch, or 0 if there is none."""
        if self._custom_loss is None:
            return 0
        return self._custom_loss(self.upscale_on_device(patch))

    def require_finite(self, measurements: Tensor) -> None:
        """Raise `UserError` if `measurements` on the CPU show a non-finite output or gradient."""
        if not measurements.isnan().any():
            return
        self.model.require_finite_passes()
        raise UserError(
            "The patch's gradient has NaN or infinity.\nIn a custom transform or loss, add a small "
            "constant wherever it takes a root, logarithm or norm of zero."
        )

    def compute_margins(self, patch: Tensor, views: TransformParams) -> Tensor:
        """Return the `(views,)` margins on full frames, each the minimum over the models."""
        patch_rgba = self._to_rgba(patch.detach())
        member_margins = compute_member_margins(
            self.model, self.objective, self.eot, patch_rgba, views, exact=False
        )
        return member_margins.amin(0)

    def compute_distance(self, patch: Tensor) -> Tensor:
        """Return the differentiable distance from the artwork, counting only visible changes."""
        visible_patch = torch.lerp(self.reference, patch, self._visibility)
        return self._distance(self._printer.apply_profile(visible_patch))

    def estimate_ssim(self, patch: Tensor, limits_worst_region: bool) -> Tensor:
        """Return a fast approximation of `measure_saved_ssim`."""
        artwork_rgba = self._render_artwork.to_rgba()
        mean, percentile = estimate_ssim(self._to_rgba(patch), artwork_rgba, self._printer)
        return compute_constrained_ssim(mean, percentile, limits_worst_region)

    def measure_saved_ssim(self, patch: Tensor, limits_worst_region: bool) -> float:
        """Return the SSIM that `patch` has once it is upscaled and quantised to 8 bits.

        Args:
            limits_worst_region: Whether the 5th percentile may lower the result.
        """
        patch_image = to_image(self.upscale_patch(patch).to_rgba())
        artwork_image = to_image(self.artwork.to_rgba())
        similarity = measure_similarity(patch_image, artwork_image, self._printer)
        mean, percentile = torch.tensor([similarity.ssim, similarity.ssim_p5], dtype=torch.float64)
        return float(compute_constrained_ssim(mean, percentile, limits_worst_region))

    def upscale_patch(self, patch: Tensor) -> Artwork:
        """Return `patch` at the artwork's full resolution, on the CPU."""
        return self.artwork.add_delta((patch - self.reference).cpu())

    def upscale_on_device(self, patch: Tensor) -> Artwork:
        """Return the differentiable `upscale_patch`, on `device`."""
        return self._device_artwork.add_delta(patch - self.reference)

    def downscale_patch(self, patch: Artwork) -> Tensor:
        """Return a full-resolution `patch` at the working resolution.

        Only the perturbation is resized, so that the artwork's detail is not added twice.
        """
        delta = patch.colors - resize_bicubic(self.artwork.colors, patch.size)
        _, _, height, width = self.reference.shape
        delta = resize_bicubic(delta, (height, width)).to(self.device)
        return (self.reference + delta).clamp(0, 1)

    @cached_property
    def _device_artwork(self) -> Artwork:
        return self.artwork.to(self.device)

    def _to_rgba(self, patch: Tensor) -> Tensor:
        """Return `patch` as the renderer takes it: `(1, 4, H, W)`, at the rendering resolution."""
        return self._render_artwork.add_delta(patch - self.reference).to_rgba()

    def _compute_margin_gradient(
        self, member: Model[Any], views: TransformParams, roi: PatchRoi | None
    ) -> Tensor:
        """Return the gradient of one model's summed soft margins, at the unmodified artwork."""

        def compute_total_margin(patch: Tensor) -> Tensor:
            images = self.eot.render(self._to_rgba(patch), views, member.preprocessing)
            with roi.restrict_to_views(views) if roi else nullcontext():
                output = member.forward(images, "smooth")
            objective = self.eot.locate_objects(views).bind_objective(self.objective)
            return objective.compute_margin(output, soft=True).sum()

        return compute_gradient(compute_total_margin, self.reference)


def _sample_check_views(eot: EOTPipeline, view_count: int) -> TransformParams:
    generator = torch.Generator().manual_seed(CHECK_SEED)
    return eot.sampler.sample(view_count, generator, quasi_random=True)
