"""The patch methods, each a choice of prior and distance for the same optimisers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from physpatch.config import OptimizationSettings
from physpatch.diffusion.prior import Prior, load_prior
from physpatch.eot.pipeline import EOTPipeline
from physpatch.imaging.artwork import Artwork
from physpatch.losses.perceptual import Distance, PerceptualDistance
from physpatch.losses.style import AdvCamDistance
from physpatch.models.ensemble import Ensemble
from physpatch.models.features import load_feature_extractor
from physpatch.objectives.base import Objective
from physpatch.patch.base import BaseOptimizer
from physpatch.patch.batch_size import adapt_config_to_batch_size, select_batch_size
from physpatch.patch.config import OptimizerConfig
from physpatch.patch.optimizer import PatchOptimizer
from physpatch.patch.paper import PaperOptimizer
from physpatch.patch.problem import (
    MAX_WORKING_WIDTH_PX,
    PatchLoss,
    PatchProblem,
    prepare_model_gradients,
)

DEFAULT_CONFIG = OptimizerConfig()


@dataclass(frozen=True)
class PatchMethod:
    """A patch method with its networks loaded, for use in any number of optimisations.

    Diff-Phys outputs the result of SDEdit. AdvCam has no prior, and uses style and content losses
    as its distance. AdvPatch has neither a prior nor a perceptual loss.
    """

    config: OptimizerConfig
    is_paper_preset: bool
    prior: Prior | None = None
    create_distance: Callable[[Tensor], Distance] = PerceptualDistance
    custom_loss: PatchLoss | None = None
    max_width_px: int = MAX_WORKING_WIDTH_PX

    @classmethod
    def from_settings(cls, settings: OptimizationSettings, device: torch.device) -> Self:
        """Return the method that `settings` names, loading its networks onto `device`."""
        is_paper_preset = settings.preset == "paper"
        if is_paper_preset:
            use_perceptual_loss = settings.method == "advcam"
        else:
            use_perceptual_loss = settings.method != "advpatch"
        config = replace(
            DEFAULT_CONFIG,
            target_success_rate=settings.success,
            max_seconds=settings.max_seconds or math.inf,
            use_perceptual_loss=use_perceptual_loss,
        )
        if settings.method == "advcam":
            extract_features = load_feature_extractor(settings.features, device)
            create_distance = partial(AdvCamDistance, extract_features=extract_features)
            return cls(config, is_paper_preset, create_distance=create_distance)
        if settings.method == "diff-phys" and settings.prior != "none":
            return cls(config, is_paper_preset, prior=load_prior(settings.prior, device))
        return cls(config, is_paper_preset)

    def with_time_limit(self, max_seconds: float | None) -> Self:
        """Return a copy that shares the networks and has the time limit `max_seconds`."""
        return replace(self, config=replace(self.config, max_seconds=max_seconds or math.inf))

    def create_config(self, model: Ensemble, min_ssim: float | None) -> OptimizerConfig:
        """Return the configuration for `model` on its device, under the constraint `min_ssim`."""
        config = replace(self.config, min_ssim=min_ssim or 0)
        input_size = max(
            (preprocessing.size for preprocessing in model.preprocessings), key=math.prod
        )
        return adapt_config_to_batch_size(
            config, select_batch_size(config, model.device, input_size)
        )

    def create_problem(
        self,
        artwork: Artwork,
        eot: EOTPipeline,
        model: Ensemble,
        objective: Objective[Any],
        *,
        measure_on_print: bool = False,
    ) -> PatchProblem:
        """Return the problem, with the model's gradients checked and its ROIs selected."""
        problem = PatchProblem(
            artwork,
            eot,
            prepare_model_gradients(artwork, eot, model),
            objective,
            prior=self.prior,
            create_distance=self.create_distance,
            width_px=self.config.paper.width_px if self.is_paper_preset else None,
            max_width_px=self.max_width_px,
            measure_on_print=measure_on_print,
            custom_loss=self.custom_loss,
        )
        problem.select_rois(self.config.roi)
        return problem

    def create_optimizer(
        self,
        problem: PatchProblem,
        config: OptimizerConfig,
        initial_patch: Artwork | None,
        generator: torch.Generator,
    ) -> BaseOptimizer:
        """Return an optimiser that starts from `initial_patch`, or for None from the artwork."""
        patch = problem.downscale_patch(initial_patch) if initial_patch else problem.reference
        patch = patch.contiguous()
        if self.is_paper_preset:
            return PaperOptimizer(problem, config, patch, generator)
        optimizer = PatchOptimizer(problem, config, patch, generator)
        if config.max_seconds < math.inf:
            optimizer.warm_up()
        return optimizer
