"""The hyperparameters of patch optimisation, grouped by component.

Terms:
    margin: The objective's value for one EOT view, in logits. It is positive if the attack
        succeeds in that view.
    distance: The perceptual distance between the patch and its artwork.
    target distance: The distance that each step is projected onto. It is about 0.2 for an easy
        objective and above 1 for a hard one.
"""

import math
from dataclasses import field
from typing import Annotated, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic.dataclasses import dataclass

STRICT_VALIDATION = ConfigDict(extra="forbid", validate_default=True)

Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
PositivePair = tuple[PositiveFloat, PositiveFloat]

# "min_distortion": Find the smallest distance that meets the target success rate.
# "max_margin": Use all the distortion that `min_ssim` allows. The size search then adjusts the
#     width to meet the target success rate.
# "probe": Like "max_margin", but end with a validation, whose margin predicts the width.
OptimizationMode = Literal["min_distortion", "max_margin", "probe"]


@dataclass(frozen=True, config=STRICT_VALIDATION)
class GradientConfig:
    """The stochastic gradient, and its Adam step."""

    # If a step's time is proportional to its views, many steps with few views converge fastest.
    # `adapt_config_to_batch_size` handles the other cases.
    batch_size: PositiveInt = 2
    # `block_steps` steps share one upload of their views and one download of their margins. The
    # controller averages over many more, so it tolerates the delay.
    block_steps: PositiveInt = 4
    # Low momentum suits gradients that are estimated from one or two views.
    betas: tuple[Beta, Beta] = (0.25, 0.99)
    # The loss is softplus(`hinge_margin` - margin), so views beyond it contribute little.
    hinge_margin: float = 3
    # The attack gradient is divided by an EMA of its norm, not by the norm itself, so that a hard
    # view outweighs an easy one. Clipping limits the influence of an outlier.
    norm_ema_weight: PositiveFraction = 0.05
    max_norm: PositiveFloat = 3


@dataclass(frozen=True, config=STRICT_VALIDATION)
class ReplayConfig:
    """The sampling of training views, and the replay of hard examples."""

    capacity: PositiveInt = 100
    # Replay starts at `min_size` stored views, since fewer would be repeated too often.
    min_size: PositiveInt = 20
    # The priority is sigmoid(`priority_margin` - margin), so marginal successes are also replayed.
    priority_margin: float = 1
    # `min_priority` is added to every priority, so that sampling works when all views succeed.
    min_priority: PositiveFloat = 1e-4
    # A replayed pose is interpolated by `pose_jitter` towards a random one, which prevents
    # overfitting to it.
    pose_jitter: Fraction = 0.25
    # A clean frame costs a forward pass to fill the ROI cache, so frames are reused. `frame_count`
    # are in use at a time, and the oldest is replaced every `frame_interval` steps.
    frame_count: PositiveInt = 6
    frame_interval: PositiveInt = 4
    # The patch moves within its frame's ROI window by up to `max_offset` of the photo's size.
    max_offset: Fraction = 0.02


@dataclass(frozen=True, config=STRICT_VALIDATION)
class ScheduleConfig:
    """The length of the `attack` stage, its learning rate and its averaging."""

    # A distant patch converges more slowly, so the step count is interpolated between the ends of
    # `target_range`.
    min_steps: PositiveFloat = 64
    max_steps: PositiveFloat = 380
    target_range: PositivePair = (0.2, 1.4)
    # A small perturbation needs small steps, so below `full_rate_target` the learning rate falls
    # with the square root of the target.
    learning_rate: PositiveFloat = 0.05
    full_rate_target: PositiveFloat = 0.4
    # Cosine annealing ends at `final_rate_steps` / step count of that rate, so a short schedule,
    # which has no steps to spare, is annealed less.
    final_rate_steps: NonNegativeFloat = 9
    # The EMA spans 1 / `ema_windows` of the steps so far. Even in a very short schedule, an average
    # is more robust than the last iterate.
    ema_windows: PositiveFloat = 12
    max_ema_weight: PositiveFraction = 0.7


@dataclass(frozen=True, config=STRICT_VALIDATION)
class ProjectionConfig:
    """The preconditioner, and the projection onto the target distance."""

    # The projection's error is corrected in the next step, so few Newton iterations suffice.
    iteration_count: PositiveInt = 2
    # A pixel's gain is (local variance + `variance_offset`) ** `variance_exponent`. An exponent of
    # 1 would invert SSIM's curvature, but it explores flat regions too slowly.
    variance_offset: PositiveFloat = 0.002
    variance_exponent: NonNegativeFloat = 0.4
    # The low-pass component is two box filters of `blur_px`. Its weight is annealed to 0.
    blur_weight: NonNegativeFloat = 5
    blur_px: PositiveInt = 5


@dataclass(frozen=True, config=STRICT_VALIDATION)
class ValidationConfig:
    """The `validate` stage: measure the patch on independent views, and correct it."""

    # With fewer views, the 5% quantile of the margins would be an extrapolation.
    view_count: PositiveInt = 64
    # A validation view takes `view_cost` times as long as a gradient step.
    view_cost: NonNegativeFloat = 0.35
    # The required rate is raised by up to `reserve_standard_errors`, on average by half of that,
    # to allow for the sampling errors of the validation and of the score.
    reserve_standard_errors: NonNegativeFloat = 2
    # Averaging several neighbouring quantiles reduces the variance of the estimate.
    quantile_count: PositiveInt = 6
    # After a retry, only the lowest margins are measured again: the allowed failure rate plus this
    # fraction of the views. The other views rarely affect the quantile.
    revalidated_fraction: PositiveFraction = 0.2
    # Retries continue while each raises the success rate, or removes `min_shortfall_reduction` of
    # the margin's shortfall.
    max_retries: NonNegativeInt = 4
    min_shortfall_reduction: Beta = 0.02
    # Retry number n increases the log target distance by at most n times `max_log_growth`. It
    # resumes the schedule at the first `retry_progress` for no increase, and the second for that.
    max_log_growth: PositiveFloat = 0.4
    retry_progress: tuple[Beta, Beta] = (0.9, 0.7)
    # Excess margin is removed by scaling the perturbation down, by at most `max_shrinkage`. The
    # margin is nearly linear in that range, so a few views determine its slope.
    max_shrinkage: Fraction = 0.2
    shrinkage_view_count: PositiveInt = 8


@dataclass(frozen=True, config=STRICT_VALIDATION)
class ControllerConfig:
    """The feedback loop of `DistortionController`."""

    initial_target: PositiveFloat = 0.3
    # A smaller distance is below the error of 8-bit quantisation.
    min_target: PositiveFloat = 0.004
    # The iterate under random prints succeeds less often than its EMA does on the typical print, so
    # the setpoint is a fraction of `target_success_rate`. The gap narrows with the learning rate,
    # so the fraction goes from the first value to the second during the schedule.
    setpoint_fractions: tuple[PositiveFraction, PositiveFraction] = (0.5, 0.92)
    # The window is long enough for a quantile, and short enough to be current.
    margin_window: PositiveInt = 56
    # The error is in standard deviations of the margins. `margin_std_offset` is added to that, in
    # case they are all nearly equal, and `max_error` limits outliers.
    margin_std_offset: PositiveFloat = 0.1
    max_error: PositiveFloat = 3
    # Increasing the log distance by `log_distance_per_std` raises the margins by one standard
    # deviation.
    log_distance_per_std: PositiveFloat = 0.5
    # Each block corrects `gain` of the error in the log target, at a rate that would add up to at
    # most `max_log_change` over the whole schedule.
    gain: PositiveFraction = 0.4
    max_log_change: PositiveFloat = 3.5
    # A hard objective gains more from steps than from distance, so unless time is short, a target
    # above `linear_growth_target` at first grows linearly instead of exponentially.
    linear_growth_target: PositiveFloat = 0.5
    # Once the setpoint is met, the target is at most `max_headroom` times the patch's distance.
    max_headroom: PositiveFloat = 1.2

    # For the limit from `min_ssim`, two offsets define the ratio of distance to 1 - SSIM at the
    # artwork, where both are 0.
    distance_offset: PositiveFloat = 0.003
    dissimilarity_offset: PositiveFloat = 0.0015
    # The limit is noisy, so a target above `limit_fraction` of it counts as being at the limit.
    limit_fraction: PositiveFraction = 0.97


@dataclass(frozen=True, config=STRICT_VALIDATION)
class PriorConfig:
    """The diffusion prior's term of the objective."""

    # `strength` is a fraction of the noise schedule. It removes speckle, but not structure.
    strength: PositiveFraction = 0.2
    # The prior's gradient has `weight` times the typical norm of the attack's.
    weight: NonNegativeFloat = 0.15
    # A call of the prior costs about two steps, at an area of `max_side_px` squared. A larger patch
    # is downscaled.
    interval: PositiveInt = 12
    max_side_px: PositiveInt = 64
    # The prior must not prevent success on a hard objective, so its weight falls to 0 between these
    # target distances.
    decay_range: PositivePair = (1.0, 1.7)


@dataclass(frozen=True, config=STRICT_VALIDATION)
class RoiConfig:
    """The selection of a region-of-interest (ROI) forward pass."""

    # The window's side is `window_scale` times the largest patch's, to allow for rotation, plus
    # `padding_px` for the blurred edge.
    window_scale: Annotated[float, Field(ge=1)] = 1.3
    padding_px: NonNegativeInt = 4
    # A window that covers more of the frame saves too little.
    max_area_fraction: PositiveFraction = 0.55
    # The bounds apply to the fraction of the network's computation that runs on the window. One
    # exit layer is tested in each interval, starting with the largest saving.
    compute_fraction_bounds: tuple[Fraction, ...] = (1, 0.85, 0.65, 0.45, 0.25)
    # Most layers lie inside a skip connection and fail to run, so up to `max_candidates` are tested
    # in each interval.
    max_candidates: PositiveInt = 12
    # The ROI gradient must reach `min_cosine_similarity` with the full gradient, over `view_count`
    # views.
    min_cosine_similarity: Fraction = 0.8
    view_count: PositiveInt = 2


@dataclass(frozen=True, config=STRICT_VALIDATION)
class PaperConfig:
    """The values in the Diff-PGD authors' code, for `PaperOptimizer`."""

    width_px: PositiveInt = 224
    steps: NonNegativeInt = 4000
    learning_rate: PositiveFloat = 0.01
    # SDEdit uses the last `sdedit_steps` (the paper's K) of a `ddim_steps` schedule.
    ddim_steps: PositiveInt = 10
    sdedit_steps: PositiveInt = 2
    # `advcam_weight` is not from the paper, because the authors' code never adds AdvCam's losses.
    advcam_weight: NonNegativeFloat = 20
    # Another step starts only if there is time for it and for the final SDEdit pass.
    last_step_cost: PositiveFloat = 1.3


@dataclass(frozen=True, config=STRICT_VALIDATION)
class OptimizerConfig:
    """The requirements and all the hyperparameters of one optimisation."""

    # The attack must succeed in `target_success_rate` of the EOT views.
    target_success_rate: PositiveFraction = 0.95
    # `min_ssim` is a hard constraint on the saved patch, and takes precedence over the success
    # rate.
    min_ssim: Fraction = 0
    # Whether `min_ssim` also limits the worst region. See `compute_constrained_ssim`.
    limits_worst_region: bool = False
    max_seconds: PositiveFloat = math.inf
    mode: OptimizationMode = "min_distortion"
    # Without the perceptual loss, as in AdvPatch, the distance is only recorded.
    use_perceptual_loss: bool = True

    # The training success rate is measured over the last `success_window` views.
    success_window: PositiveInt = 50
    # Eight bisection steps resolve the scale that meets `min_ssim` to one 8-bit level.
    ssim_bisection_steps: PositiveInt = 8

    gradient: GradientConfig = field(default_factory=GradientConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    projection: ProjectionConfig = field(default_factory=ProjectionConfig)
    controller: ControllerConfig = field(default_factory=ControllerConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    prior: PriorConfig = field(default_factory=PriorConfig)
    roi: RoiConfig = field(default_factory=RoiConfig)
    paper: PaperConfig = field(default_factory=PaperConfig)
