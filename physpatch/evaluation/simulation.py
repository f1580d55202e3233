"""Simulation of a patch in the pose and illumination that were measured in a real photo."""

from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from physpatch.config import TransformRanges
from physpatch.eot.backgrounds import Background
from physpatch.eot.params import TransformParams, make_median_params
from physpatch.eot.pipeline import EOTPipeline
from physpatch.evaluation.measurement import BLUR_FLOOR_PX, Observation, PatchMeasurer
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import Objective, compute_margins

# One photo barely constrains these printer and camera parameters, so they are sampled instead.
UNMEASURED_PARAMETERS = (
    *(name for name in TransformRanges.model_fields if name.startswith("ink_")),
    "glare",
    "contrast",
    "sharpening",
    "chroma_blur",
)
SAMPLE_COUNT = 4
MIN_RENDER_WIDTH_PX = 8
MIN_PREDICTED_LEVEL = 0.01  # Keeps the divisor of the illumination gain positive.


def compute_simulated_margin(
    photo: Image.Image,
    observation: Observation,
    measurer: PatchMeasurer,
    model: Ensemble,
    objective: Objective[Any],
) -> float:
    """Return the margin when a simulated print is composited over the real sticker in `photo`.

    The rest of the photo is unchanged, so any difference from the real margin is due to the print.
    The result is the minimum over the models, averaged over `SAMPLE_COUNT` simulated prints.
    """
    scale = observation.measurement.scale
    ranges = measurer.ranges.model_copy(update={"scale": (scale, scale), "digital": False})
    background = Background("", photo, box=measurer.estimate_object_box(observation, photo.size))
    eot = EOTPipeline([background], ranges, measurer.profile, measurer.surface, model.device)
    params = _build_measured_params(observation, eot)

    width_px = max(eot.compute_render_width(model.preprocessings), MIN_RENDER_WIDTH_PX)
    patch_rgba = measurer.patch.cut_out().resize_to_width(width_px).to_rgba()
    outputs = model.predict(eot.render_inputs(patch_rgba, params, model.preprocessings))
    objective = eot.locate_objects(params).bind_objective(objective)
    return round(float(compute_margins(objective, outputs).amin(0).mean()), 3)


def _build_measured_params(observation: Observation, eot: EOTPipeline) -> TransformParams:
    """Return `SAMPLE_COUNT` views that differ only in `UNMEASURED_PARAMETERS`."""
    measurement = observation.measurement
    mean_predicted_rgb = observation.predicted_rgb.mean(0).clip(MIN_PREDICTED_LEVEL)
    illumination = observation.measured_rgb.mean(0) / mean_predicted_rgb
    # Gaussian blurs add in quadrature.
    blur_px = max(measurement.blur_px**2 - BLUR_FLOOR_PX**2, 0) ** 0.5
    measured_params = replace(
        make_median_params(eot.ranges),
        corners=torch.from_numpy(observation.outline).float()[None],
        bend_deg=torch.tensor([measurement.bend_deg]),
        illumination=torch.from_numpy(illumination).float()[None],
        blur_px=torch.full((1,), blur_px),
    )
    generator = torch.Generator().manual_seed(0)
    sampled_params = eot.sampler.sample(SAMPLE_COUNT, generator, quasi_random=True)
    return replace(
        TransformParams.concatenate([measured_params] * SAMPLE_COUNT),
        **{name: getattr(sampled_params, name) for name in UNMEASURED_PARAMETERS},
    )
