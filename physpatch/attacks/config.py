"""Base classes of the attack configs, and the defaults for epsilon and the step size."""

import math
from typing import Any, ClassVar, Self

from pydantic import Field

from physpatch.config import NORMS, AttackSettings, Epsilon, Norm, Preset
from physpatch.errors import UserError, format_option
from physpatch.formatting import format_epsilon
from physpatch.units import parse_epsilon

REFERENCE_SIDE_PX = 224
# These apply at `REFERENCE_SIDE_PX`. The l2 and l1 values scale with the side of the input.
DEFAULT_EPSILONS: dict[Norm, float] = {"linf": 16 / 255, "l2": 3, "l1": 60}
MIN_EPSILON = 1 / 255
# The step size divided by epsilon. For linf this is the Diff-PGD paper's 2/255 over 16/255.
RELATIVE_STEP_SIZES: dict[Norm, float] = {"linf": 1 / 8, "l2": 1 / 8, "l1": 1 / 4}
# The sum of all step sizes is at least this multiple of epsilon, if there are two steps or more.
MIN_RELATIVE_PATH_LENGTH = 1.25


class AttackConfig(AttackSettings):
    """The hyperparameters of one attack. The defaults are the fastest effective settings.

    Attributes:
        paper_defaults: The fields that have other values under the "paper" preset.
        uses_prior, uses_style: Which `AuxiliaryNetworks` the attack requires.
    """

    paper_defaults: ClassVar[dict[str, Any]] = {}
    uses_prior: ClassVar[bool] = False
    uses_style: ClassVar[bool] = False

    @classmethod
    def from_options(
        cls,
        input_size: tuple[int, int],
        preset: Preset = "default",
        has_mask: bool = False,
        is_quantized: bool = True,
        **options: Any,
    ) -> Self:
        """Build a config from the user's options, and reject any that the attack would ignore.

        Args:
            input_size: The model's input width and height, which scale the l2 and l1 defaults.
            preset: "paper" selects the published hyperparameters as the defaults.
            has_mask: Whether the attack is regional, for which a paper may use other values.
            is_quantized: Whether the result is rounded to 8 bits, which needs a minimum epsilon.
            options: Field values and epsilons. None selects the default.
        """
        if preset not in ("default", "paper"):
            raise UserError(
                f"{format_option('preset', preset)} is not a known preset.\nUse default or paper."
            )
        explicit_options = {name: value for name, value in options.items() if value is not None}
        fields = cls.resolve_fields(explicit_options, input_size, is_quantized)
        if unknown_names := fields.keys() - cls.model_fields.keys():
            raise UserError(
                f"The {cls.get_method_name()} attack has no option "
                f"{format_option(min(unknown_names))}.\nRemove it, or check its spelling."
            )
        defaults = cls.get_paper_defaults(has_mask) if preset == "paper" else {}
        return cls(**defaults | fields)

    @classmethod
    def get_method_name(cls) -> str:
        return str(cls.model_fields["method"].default)

    @classmethod
    def get_paper_defaults(cls, has_mask: bool) -> dict[str, Any]:
        return cls.paper_defaults

    @classmethod
    def resolve_fields(
        cls, options: dict[str, Any], input_size: tuple[int, int], is_quantized: bool
    ) -> dict[str, Any]:
        """Convert the options that are not fields, such as `eps`, to field values."""
        return options

    @property
    def model_pass_count(self) -> int:
        """A rough count of forward and backward passes for an image that never stops early."""
        return 100

    @property
    def denoiser_call_count(self) -> int:
        """A rough cost of the diffusion prior for one image, in forward passes."""
        return 0

    def validate_requirements(self, is_targeted: bool) -> None:
        """Raise `UserError` before any work starts if the attack cannot run."""


class SingleNormConfig(AttackConfig):
    """An attack within one epsilon ball, which the options `norm` and `eps` define."""

    @classmethod
    def resolve_fields(
        cls, options: dict[str, Any], input_size: tuple[int, int], is_quantized: bool
    ) -> dict[str, Any]:
        fields = dict(options)
        norm = fields.pop("norm", "linf")
        epsilon = resolve_epsilon(
            norm, fields.pop("eps", None), input_size, is_quantized=is_quantized
        )
        return {"budgets": {norm: epsilon}} | fields


class IterativeConfig(AttackConfig):
    """An attack that takes projected gradient steps."""

    steps: int = Field(default=10, ge=1)
    early_stop: bool = True

    @property
    def model_pass_count(self) -> int:
        return self.steps

    @property
    def summary(self) -> str:
        step_limit = f"at most {self.steps}" if self.early_stop else str(self.steps)
        return f"{super().summary}, {step_limit} steps"

    def get_step_size(self, norm: Norm) -> float:
        """Return the step size for `norm`, increased if `steps` is too few to reach epsilon."""
        relative_step_size = max(RELATIVE_STEP_SIZES[norm], MIN_RELATIVE_PATH_LENGTH / self.steps)
        return min(relative_step_size, 1) * self.budgets[norm]


def resolve_epsilon(
    norm: Norm,
    eps: Epsilon | None,
    input_size: tuple[int, int],
    keyword: str = "eps",
    *,
    is_quantized: bool = True,
) -> float:
    """Parse and validate a perturbation budget, on a pixel scale of 0 to 1.

    Args:
        norm: The norm that `eps` bounds.
        eps: A number or a fraction such as "8/255". None selects the default for `input_size`.
        input_size: The model's input width and height.
        keyword: The parameter that supplied `eps`, for error messages.
        is_quantized: Whether the result is rounded to 8 bits, which needs `MIN_EPSILON`.
    """
    if norm not in NORMS:
        raise UserError(f"{format_option('norm', norm)} is not a known norm.\nUse linf, l2 or l1.")
    pixel_count = math.prod(input_size)
    if eps is None:
        scale = 1 if norm == "linf" else math.sqrt(pixel_count) / REFERENCE_SIDE_PX
        return DEFAULT_EPSILONS[norm] * scale

    epsilon = parse_epsilon(eps, keyword)
    max_distance = {"linf": 1, "l2": math.sqrt(3 * pixel_count), "l1": 3 * pixel_count}[norm]
    if epsilon >= max_distance:
        if norm == "linf":
            hint = f"Did you mean {epsilon:g}/255?"
        else:
            hint = f"Use a value below {max_distance:.0f}."
        raise UserError(
            f"{format_option(keyword, eps)} allows any image under the {norm} norm, because pixel "
            f"values are in [0, 1].\n{hint}"
        )
    if is_quantized and not epsilon >= MIN_EPSILON:  # This form also rejects NaN.
        raise UserError(
            f"{format_option(keyword, eps)} changes no 8-bit pixel.\n"
            f"Use {format_epsilon(MIN_EPSILON)} or more."
        )
    if not epsilon > 0:
        raise UserError(f"{format_option(keyword, eps)} is out of range.\nUse a positive value.")
    return epsilon
