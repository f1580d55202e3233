"""Diff-PGD and Diff-rPGD (Xue et al., 2023): PGD on the composition of SDEdit and the model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field, computed_field
from torch import Tensor

from physpatch.attacks.base import AttackBatch, AttackOutput, AuxiliaryNetworks
from physpatch.attacks.pgd import PGDConfig, run_projected_descent
from physpatch.config import SDEditGradient
from physpatch.diffusion.prior import Prior
from physpatch.diffusion.sdedit import compute_ddim_strengths, sdedit
from physpatch.errors import UserError, format_option

# The approximate cost of differentiating through SDEdit, relative to its forward pass.
EXACT_GRADIENT_COST = 4
NOISE_BLOCK_SIZE = 5  # The number of noise samples in one upload.


class DiffPGDConfig(PGDConfig):
    """The hyperparameters of Diff-PGD.

    Attributes:
        gradient: "exact" differentiates through SDEdit. "accelerated" treats its Jacobian as
            the identity.
        refresh: The number of accelerated steps that reuse one SDEdit output. At 5, fewer
            adversarial examples survive purification.
        ddim_steps, k: The paper's T_s and K. If both are None, SDEdit makes one denoiser call,
            at the first timestep of "DDIM50, K = 3".
        purify: Whether to compute the purified output, x^n_0, as well.
    """

    method: str = "diff-pgd"
    early_stop: bool = False
    gradient: SDEditGradient = "accelerated"
    refresh: int = Field(default=2, ge=1)
    ddim_steps: int | None = Field(default=None, ge=1)
    k: int | None = Field(default=None, ge=0)
    purify: bool = Field(default=True, exclude=True)

    uses_prior = True
    default_ddim_steps: ClassVar[int] = 50
    default_k: ClassVar[int] = 3
    paper_defaults: ClassVar[dict[str, Any]] = {"gradient": "exact", "refresh": 1}
    outputs: ClassVar[tuple[str, ...]] = ("adversarial", "purified")
    notes: ClassVar[tuple[str, ...]] = (
        "adversarial/ is the paper's x^n, which is within the perturbation budget. "
        "purified/ is x^n_0, the SDEdit output for x^n, which may exceed it.",
    )

    @classmethod
    def get_paper_defaults(cls, has_mask: bool) -> dict[str, Any]:
        return cls.paper_defaults | {"k": 2 if has_mask else 3}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sdedit_times(self) -> tuple[float, ...]:
        """The SDEdit strength of each denoiser call, as a fraction of the noise schedule."""
        if self.ddim_steps is None and self.k is None:
            strengths = compute_ddim_strengths(
                DiffPGDConfig.default_ddim_steps, DiffPGDConfig.default_k
            )
            return strengths[:1]
        return compute_ddim_strengths(*self._ddim_schedule)

    @property
    def _ddim_schedule(self) -> tuple[int, int]:
        """`ddim_steps` and `k`, with the defaults in place of None."""
        k = self.default_k if self.k is None else self.k
        return self.ddim_steps or self.default_ddim_steps, k

    @property
    def denoiser_call_count(self) -> int:
        if self.gradient == "exact":
            sdedit_count = EXACT_GRADIENT_COST * self.steps
        else:
            sdedit_count = math.ceil(self.steps / self.refresh)
        # One more SDEdit computes the purified output.
        return (sdedit_count + 1) * len(self.sdedit_times)

    def validate_requirements(self, is_targeted: bool) -> None:
        ddim_steps, k = self._ddim_schedule
        if k >= ddim_steps:
            raise UserError(
                f"{format_option('k', k)} must be less than "
                f"{format_option('ddim_steps', ddim_steps)}.\n"
                f"Decrease {format_option('k')} or increase {format_option('ddim_steps')}."
            )


class SDEditTransform:
    """SDEdit as an `InputTransform`, inside the mask of `batch`.

    Args:
        seeds: One for each image. Its noise samples are consecutive draws from that seed, so they
            depend on neither the batch nor the device.
    """

    def __init__(
        self, batch: AttackBatch, config: DiffPGDConfig, prior: Prior, seeds: Sequence[int]
    ) -> None:
        self._batch = batch
        self._config = config
        self._prior = prior
        self._seeds = seeds
        self._steps_per_sample = 1 if config.gradient == "exact" else config.refresh
        self._noise_samples = self._iter_noise_samples()
        self._residuals = torch.zeros_like(batch.images)

    def __call__(self, images: Tensor, active_indices: Tensor, step: int) -> Tensor:
        if step % self._steps_per_sample == 0:
            noise = next(self._noise_samples)[active_indices]
            mask = None if self._batch.mask is None else self._batch.mask[active_indices]
            if self._config.gradient == "exact":
                return self._apply_sdedit(images, noise, mask)
            detached = images.detach()
            self._residuals[active_indices] = self._apply_sdedit(detached, noise, mask) - detached
        # Adding a constant residual gives SDEdit an identity Jacobian (the paper's Equation 11).
        return images + self._residuals[active_indices]

    def purify_output(self, output: AttackOutput) -> Tensor:
        """Return x^n_0, the SDEdit output for each adversarial image."""
        noise = []
        for seed, step_count in zip(self._seeds, output.step_counts.tolist(), strict=True):
            sample_index = min(step_count, self._config.steps - 1) // self._steps_per_sample
            # Steps that shared one noise sample were optimised for it, so x^n_0 reuses it.
            if self._steps_per_sample == 1:
                sample_index += 1
            generator = torch.Generator().manual_seed(seed)
            for _ in range(sample_index + 1):
                sample = self._sample_noise([generator])
            noise.append(sample)
        device_noise = torch.cat(noise).to(output.adversarial.device)
        return self._apply_sdedit(output.adversarial, device_noise, self._batch.mask)

    def _iter_noise_samples(self) -> Iterator[Tensor]:
        """Yield the `(B, 3, H, W)` noise of each SDEdit. One upload transfers several samples."""
        generators = [torch.Generator().manual_seed(seed) for seed in self._seeds]
        sample_count = math.ceil(self._config.steps / self._steps_per_sample)
        for start in range(0, sample_count, NOISE_BLOCK_SIZE):
            block_size = min(NOISE_BLOCK_SIZE, sample_count - start)
            block = [self._sample_noise(generators) for _ in range(block_size)]
            yield from torch.stack(block).to(self._batch.images.device)

    def _sample_noise(self, generators: Sequence[torch.Generator]) -> Tensor:
        """Return one image of standard normal noise from each generator, on the CPU."""
        shape = self._batch.images.shape[1:]
        return torch.stack([torch.randn(shape, generator=generator) for generator in generators])

    def _apply_sdedit(self, images: Tensor, noise: Tensor, mask: Tensor | None) -> Tensor:
        float_mask = None if mask is None else mask.float()
        purified = sdedit(self._prior, images.float(), self._config.sdedit_times, noise, float_mask)
        return purified.to(images.dtype)


def run_diff_pgd(
    batch: AttackBatch,
    config: DiffPGDConfig,
    networks: AuxiliaryNetworks,
    seeds: Sequence[int] | None = None,
) -> AttackOutput:
    """Return x^n, which is within epsilon, and the purified x^n_0, which may not be.

    Args:
        seeds: The seed of each image's noise, if it is not derived from `batch`.
    """
    assert networks.prior
    transform = SDEditTransform(batch, config, networks.prior, seeds or batch.compute_image_seeds())
    output = run_projected_descent(batch, config, transform=transform)
    if not config.purify:
        return output
    return replace(output, extra_images={"purified": transform.purify_output(output)})
