"""User-facing settings, with their defaults and valid ranges.

The command line imports this module for `--help`, so it must not import heavy libraries.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from physpatch.errors import UserError, format_option
from physpatch.formatting import format_epsilon

VERSION = "0.6.0"

DEFAULT_MODEL = "resnet50.tv_in1k"
PAPER_FEATURE_MODEL = "vgg19.tv_in1k"  # The paper's feature extractor for the style loss.
DEFAULT_SIZE = "80mm"
DEFAULT_MAX_SIZE = "160mm"  # The upper bound of an audit's size search.
DEFAULT_AUDIT_SUCCESS = 0.5
DEFAULT_PAPER: Final = "a4"
DEFAULT_DEMO_DIRECTORY = "physpatch-demo"
DEFAULT_VIDEO_FRAMES = 30
DEFAULT_MIN_SSIM = 0.75  # Applies only when the patch size is searched for.
MIN_RECOGNIZABLE_SSIM = 0.6  # Below this SSIM, a patch no longer resembles its artwork.
DEFAULT_SHIFT = 0.1  # Maximum offset of the patch centre, as a fraction of the photo's short side.
MAX_SHOWN_NOTES = 3  # The number printed in the terminal, and left expanded in a report.

MethodName = Literal["diff-phys", "advpatch", "advcam"]
Preset = Literal["default", "paper"]
ResizeMode = Literal["crop", "stretch", "pad"]
PaperSize = Literal["a4", "letter"]
Norm = Literal["linf", "l2", "l1"]
SDEditGradient = Literal["accelerated", "exact"]
DefenceName = Literal["none", "jpeg", "lgs", "sdedit"]
MetricName = Literal["lpips", "wasserstein"]
Epsilon = str | float  # A number, or a fraction such as "8/255".
InputSize = int | str | tuple[int, int]  # The side of a square, or (height, width).
Range = tuple[float, float]  # (minimum, maximum)
Region = tuple[float, float, float, float]  # (left, top, right, bottom), as fractions of a photo.

NORMS: tuple[Norm, ...] = ("linf", "l2", "l1")

# These are the defaults of `compare`.
DEFAULT_DEFENCES: tuple[DefenceName, ...] = ("none", "jpeg", "sdedit")
DEFAULT_TRANSFER_MODELS = ("resnet18.a1_in1k", "google/vit-base-patch16-224")
DEFAULT_COMPARED_ATTACKS = ("pgd", "pgd-l2", "pgd-l1", "diff-pgd", "mpa")

# This maps each attack name that `compare` accepts to its method and the norms that constrain it.
COMPARED_ATTACKS: dict[str, tuple[str, tuple[Norm, ...]]] = {
    "pgd": ("pgd", ("linf",)),
    "diff-pgd": ("diff-pgd", ("linf",)),
    "autoattack": ("autoattack", ("linf",)),
    "pgd-l2": ("pgd", ("l2",)),
    "diff-pgd-l2": ("diff-pgd", ("l2",)),
    "autoattack-l2": ("autoattack", ("l2",)),
    "pgd-l1": ("pgd", ("l1",)),
    "autoattack-l1": ("autoattack", ("l1",)),
    "mpa": ("mpa", NORMS),
    "msd": ("msd", NORMS),
    "worst": ("worst", NORMS),
}


class Settings(BaseModel):
    """Base class of frozen settings. An invalid value raises a `UserError` that names it."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, validate_default=True
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError(_format_validation_error(error, values)) from None


def _format_validation_error(error: ValidationError, values: Mapping[str, Any]) -> str:
    """Return a message for the first failure in `error`, with its keyword and value."""
    failure = error.errors()[0]
    reason = failure["msg"].removeprefix("Value error, ").rstrip(".")
    if not failure["loc"]:  # A model validator's error belongs to no single field.
        return f"{reason}."
    keyword = str(failure["loc"][0])
    if failure["type"] == "extra_forbidden":
        return f"{format_option(keyword)} is not a known option.\nRemove it, or check its spelling."
    if keyword not in values and failure["type"] == "missing":
        return f"{format_option(keyword)} is required."
    # For a tuple, `failure["input"]` holds only the invalid element.
    value = values.get(keyword, failure["input"])
    return f"{format_option(keyword, value)} is invalid.\n{reason}."


def _make_range_validator(minimum: float, maximum: float) -> AfterValidator:
    def validate_range(bounds: Range) -> Range:
        if not minimum <= bounds[0] <= bounds[1] <= maximum:
            raise ValueError(f"Use MIN and MAX with {minimum:g} <= MIN <= MAX <= {maximum:g}")
        return bounds

    return AfterValidator(validate_range)


def _validate_region(region: Region) -> Region:
    left, top, right, bottom = region
    if not (0 <= left <= right <= 1 and 0 <= top <= bottom <= 1):
        raise ValueError("Use left, top, right and bottom as fractions of the photo, from 0 to 1")
    return region


class TransformRanges(Settings):
    """The EOT distribution. Each view samples its parameters uniformly from these ranges.

    The field order determines the order of the random draws, so changing it changes every
    seeded result. The descriptions are the command line's help text.
    """

    scale: Annotated[Range, _make_range_validator(0.02, 1)] = Field(
        default=(0.2, 0.3), description="Patch width, as a fraction of the photo's short side."
    )
    region: Annotated[Region, AfterValidator(_validate_region)] | None = Field(
        default=None,
        description="Bounds of the patch centre, as fractions of the photo "
        "(default: within 0.1 of the short side from the object's centre).",
    )
    rotation_deg: Annotated[Range, _make_range_validator(-180, 180)] = Field(
        default=(-15, 15), description="Clockwise in-plane rotation of the patch, in degrees."
    )
    tilt_deg: Annotated[Range, _make_range_validator(0, 75)] = Field(
        default=(0, 35), description="Out-of-plane rotation of the patch, in degrees."
    )
    zoom: Annotated[Range, _make_range_validator(1, 3)] = Field(
        default=(1, 1.25), description="Magnification of the background, about the patch."
    )
    brightness: Annotated[Range, _make_range_validator(0.1, 3)] = Field(
        default=(0.85, 1.1), description="Gain on the patch only."
    )
    exposure: Annotated[Range, _make_range_validator(0.1, 3)] = Field(
        default=(0.8, 1.2), description="Gain on the whole photo."
    )
    cast: Annotated[Range, _make_range_validator(0.5, 1.5)] = Field(
        default=(0.96, 1.04), description="Colour cast, as an independent gain on each channel."
    )
    ink_black: Annotated[Range, _make_range_validator(0, 0.5)] = Field(
        default=(0.05, 0.21), description="Black level of the print."
    )
    ink_white: Annotated[Range, _make_range_validator(0.5, 1)] = Field(
        default=(0.9, 1), description="White level of the paper."
    )
    ink_gamma: Annotated[Range, _make_range_validator(0.3, 3)] = Field(
        default=(0.75, 1.4), description="Gamma of the print. Above 1, midtones are darker."
    )
    ink_dullness: Annotated[Range, _make_range_validator(0, 10)] = Field(
        default=(0, 2.5), description="Gamut compression of saturated colours. 0 disables it."
    )
    ink_red_green: Annotated[Range, _make_range_validator(0, 2)] = Field(
        default=(0.7, 1.1), description="Chroma gain of the print on the red-green axis."
    )
    ink_yellow_blue: Annotated[Range, _make_range_validator(0, 2)] = Field(
        default=(0.45, 1.05), description="Chroma gain of the print on the yellow-blue axis."
    )
    ink_tint: Annotated[Range, _make_range_validator(-0.3, 0.3)] = Field(
        default=(-0.05, 0.05), description="Chroma offset of the print on each of those two axes."
    )
    glare: Annotated[Range, _make_range_validator(0, 0.8)] = Field(
        default=(0, 0.12), description="Opacity of white veiling glare over the patch."
    )
    contrast: Annotated[Range, _make_range_validator(0.5, 1.5)] = Field(
        default=(0.85, 1.2), description="Slope of the camera's tone curve at mid-grey."
    )
    sharpening: Annotated[Range, _make_range_validator(-1, 2)] = Field(
        default=(-0.3, 0.2), description="Amount of the camera's unsharp mask on luma."
    )
    chroma_blur: Annotated[Range, _make_range_validator(0, 1)] = Field(
        default=(0, 0.2), description="Fraction of high-frequency chroma that the camera removes."
    )
    blur_px: Annotated[Range, _make_range_validator(0, 10)] = Field(
        default=(0, 0.6), description="Gaussian blur sigma, in pixels of the model's input."
    )
    noise: Annotated[Range, _make_range_validator(0, 0.5)] = Field(
        default=(0, 0.008), description="Sensor noise at the model's input, on a 0 to 1 scale."
    )
    # This is not a range. It pastes the patch on whole pixels, anywhere on the object.
    digital: bool = Field(default=False, exclude_if=lambda digital: not digital)

    @model_validator(mode="after")
    def _require_upright_digital_patch(self) -> Self:
        if self.digital and any((*self.rotation_deg, *self.tilt_deg)):
            raise ValueError("A digital patch is aligned to the pixels. Omit its rotation and tilt")
        return self

    @property
    def bounding_region(self) -> Region:
        """`region`, or a box that contains the default region at any aspect ratio."""
        if self.region is not None:
            return self.region
        lower, upper = 0.5 - DEFAULT_SHIFT, 0.5 + DEFAULT_SHIFT
        return lower, lower, upper, upper


RANGE_NAMES = tuple(name for name in TransformRanges.model_fields if name != "digital")

# These are the identity values of every range except the scale and the position.
IDENTITY_RANGES: dict[str, Any] = {
    "brightness": (1, 1),
    "rotation_deg": (0, 0),
    "tilt_deg": (0, 0),
    "zoom": (1, 1),
    "exposure": (1, 1),
    "cast": (1, 1),
    "ink_black": (0, 0),
    "ink_white": (1, 1),
    "ink_gamma": (1, 1),
    "ink_dullness": (0, 0),
    "ink_red_green": (1, 1),
    "ink_yellow_blue": (1, 1),
    "ink_tint": (0, 0),
    "glare": (0, 0),
    "contrast": (1, 1),
    "sharpening": (0, 0),
    "chroma_blur": (0, 0),
    "blur_px": (0, 0),
    "noise": (0, 0),
}
# The paper varies only the background, scale, position and brightness.
PAPER_RANGES: dict[str, Any] = IDENTITY_RANGES | {"brightness": (0.5, 1.5)}
# With these ranges, every pixel outside the patch is unchanged.
FIXED_BACKGROUND_RANGES: dict[str, Any] = {
    name: IDENTITY_RANGES[name] for name in ("zoom", "exposure", "cast", "blur_px", "noise")
}


def build_transform_ranges(preset: str, overrides: Mapping[str, Any]) -> TransformRanges:
    """Return the EOT ranges of `preset`, with the fields in `overrides` replaced.

    `digital` among the overrides selects `IDENTITY_RANGES` instead of the preset's.
    """
    preset_ranges = PAPER_RANGES if preset == "paper" else {}
    if overrides.get("digital"):
        preset_ranges = IDENTITY_RANGES
    return TransformRanges(**{**preset_ranges, **overrides})


class OptimizationSettings(Settings):
    """The user-facing settings of patch optimisation.

    Attributes:
        success: The target attack success rate over the EOT views.
        max_seconds: The time limit of the optimisation, if any.
        prior: The diffusion model of `diff-phys`.
        features: The feature extractor of `advcam`.
    """

    method: MethodName = "diff-phys"
    preset: Preset = "default"
    success: float = Field(default=0.95, gt=0, le=1)
    max_seconds: float | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    prior: str = "google/ddpm-cifar10-32"
    features: str = "resnet18.a1_in1k"


DEFAULT_OPTIMIZATION = OptimizationSettings()


def validate_min_ssim(min_ssim: float | None, settings: OptimizationSettings) -> float | None:
    """Return the `likeness` option unchanged, if it is in range and the method supports it."""
    if min_ssim is not None and not 0 <= min_ssim < 1:
        raise UserError(
            f"{format_option('likeness', min_ssim)} is out of range.\n"
            "Use an SSIM of at least 0 and below 1, such as 0.75."
        )
    if min_ssim and settings.method == "advpatch":
        raise UserError(
            f"{format_option('method', 'advpatch')} has no similarity constraint, so it cannot "
            f"satisfy {format_option('likeness', min_ssim)}.\nChoose another method."
        )
    return min_ssim


class HardeningSettings(Settings):
    """The user-facing settings of adversarial patch training.

    Attributes:
        scale: The range of the patches' widths, as a fraction of the input's short side.
        max_accuracy_drop: The limit on the loss of clean validation accuracy, as a fraction.
        learning_rate: AdamW's peak rate. The default is derived from the network's size.
        batch_size: The clean images in each step of each process. The default is derived from the
            dataset's size.
    """

    scale: Annotated[Range, _make_range_validator(0.02, 1)] = (0.2, 0.45)
    epochs: int = Field(default=10, gt=0)
    max_accuracy_drop: float = Field(default=0.02, ge=0, le=1)
    learning_rate: float | None = Field(default=None, gt=0)
    batch_size: int | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**63)


DEFAULT_HARDENING = HardeningSettings()


class AttackSettings(Settings):
    """The part of a digital attack's configuration that results and reports use.

    Attributes:
        budgets: The epsilon of each norm that constrains the perturbation.
        outputs: The subdirectories that the attack writes its images to.
        notes: Caveats to include with the attack's results.
    """

    method: str
    budgets: dict[Norm, float] = Field(default_factory=dict)

    outputs: ClassVar[tuple[str, ...]] = ("adversarial",)
    notes: ClassVar[tuple[str, ...]] = ()

    @property
    def summary(self) -> str:
        return ", ".join(
            f"{norm} epsilon {format_epsilon(epsilon, norm)}"
            for norm, epsilon in self.budgets.items()
        )
