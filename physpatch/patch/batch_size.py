"""The number of EOT views in a gradient step, and the schedule that suits it."""

import math
from dataclasses import replace

import torch

from physpatch.models.preprocessing import Size
from physpatch.patch.config import OptimizerConfig

# A step has a fixed overhead for launching its operators. On a GPU, or for an input of at most
# `MAX_SMALL_INPUT_PIXELS`, that overhead exceeds the model's time, so more views cost little.
MAX_SMALL_INPUT_PIXELS = 64 * 64
SMALL_INPUT_BATCH_SIZE = 8
CUDA_BATCH_PIXELS = 32 * 224 * 224
CUDA_BATCH_SIZES = 4, 32  # the minimum and the maximum
# The gradient's noise falls with the square root of the batch size, and so does the step count.
# Below this factor, the controller has too few steps to converge.
MIN_STEP_FACTOR = 0.5

DATASET_BATCH_SIZE = 4
DATASET_STEP_RANGE = 150, 1000


def select_batch_size(config: OptimizerConfig, device: torch.device, input_size: Size) -> int:
    """Return the views in each step, for a model whose input has `input_size`."""
    pixel_count = math.prod(input_size)
    if device.type == "cuda":
        min_size, max_size = CUDA_BATCH_SIZES
        return min(max(CUDA_BATCH_PIXELS // pixel_count, min_size), max_size)
    if pixel_count <= MAX_SMALL_INPUT_PIXELS:
        return SMALL_INPUT_BATCH_SIZE
    return config.gradient.batch_size


def adapt_config_to_batch_size(config: OptimizerConfig, batch_size: int) -> OptimizerConfig:
    """Return `config` with `batch_size` views in each of correspondingly fewer steps.

    A window of views spans the same fraction of the schedule as it does in `config`.
    """
    batch_factor = batch_size / config.gradient.batch_size
    step_factor = max(batch_factor**-0.5, MIN_STEP_FACTOR)

    def scale_window(view_count: int) -> int:
        return math.ceil(view_count * batch_factor * step_factor)

    schedule, replay, validation = config.schedule, config.replay, config.validation
    return replace(
        config,
        success_window=scale_window(config.success_window),
        gradient=replace(config.gradient, batch_size=batch_size),
        schedule=replace(
            schedule,
            min_steps=step_factor * schedule.min_steps,
            max_steps=step_factor * schedule.max_steps,
        ),
        replay=replace(
            replay, capacity=scale_window(replay.capacity), min_size=scale_window(replay.min_size)
        ),
        controller=replace(
            config.controller, margin_window=scale_window(config.controller.margin_window)
        ),
        validation=replace(
            validation,
            view_count=scale_window(validation.view_count),
            view_cost=validation.view_cost / batch_factor,
        ),
        prior=replace(config.prior, interval=math.ceil(step_factor * config.prior.interval)),
    )


def adapt_config_to_dataset(config: OptimizerConfig) -> OptimizerConfig:
    """Return `config` for a universal patch, whose views differ far more than one object's do.

    With its retry, the longest schedule has fewer than 6,000 views on the CPU.
    """
    config = adapt_config_to_batch_size(config, DATASET_BATCH_SIZE)
    min_steps, max_steps = DATASET_STEP_RANGE
    return replace(
        config,
        schedule=replace(config.schedule, min_steps=min_steps, max_steps=max_steps),
        validation=replace(config.validation, max_retries=1),
    )
