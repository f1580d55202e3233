"""Checks of tensor values that do not synchronise an accelerator with the host."""

import torch
from torch import Tensor

from physpatch.errors import UserError

NON_FINITE_OUTPUT = "{name} returned NaN or infinity.\nCheck its weights."
NON_FINITE_GRADIENT = (
    "{name} has NaN or infinity in its gradient, so it cannot be attacked.\n"
    "Add a small constant wherever it takes a root, logarithm or norm of zero."
)


class DeferredChecks:
    """Raises at once for a CPU tensor, and accumulates a flag on any other device."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._flags: dict[tuple[str, torch.device], Tensor] = {}

    def check_condition(self, is_valid: Tensor, message: str) -> None:
        """Record the error `message` unless all of the boolean `is_valid` is true.

        Args:
            message: The text of the `UserError`, in which `{name}` is replaced by the model's name.
        """
        if is_valid.device.type == "cpu":
            if not is_valid.all():
                raise UserError(message.format(name=self._name))
            return
        key = message, is_valid.device
        if key not in self._flags:
            with torch.inference_mode(False):
                self._flags[key] = torch.ones((), dtype=torch.bool, device=is_valid.device)
        self._flags[key].logical_and_(is_valid.all())

    def check_output(self, output: Tensor) -> Tensor:
        """Record an error if `output` has NaN or infinity, and return it."""
        self.check_condition(output.detach().isfinite(), NON_FINITE_OUTPUT)
        return output

    def check_gradient(self, images: Tensor) -> Tensor:
        """Return a view of `images` that records an error if its gradient is not finite."""
        if not images.requires_grad:
            return images

        def check_values(gradient: Tensor | None) -> None:
            if gradient is not None:
                self.check_condition(gradient.isfinite(), NON_FINITE_GRADIENT)

        images = images.view_as(images)  # The hook must not persist on the caller's tensor.
        images.register_hook(check_values)
        return images

    def raise_failures(self) -> None:
        """Read the flags in one transfer. If a check failed, reset them and raise `UserError`."""
        if not self._flags:
            return
        flags = list(self._flags.values())
        results = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
        for (message, _), has_passed in zip(self._flags, results, strict=True):
            if not has_passed:
                for flag in flags:
                    flag.fill_(True)
                raise UserError(message.format(name=self._name))
