"""Style-transfer attacks: the two-stage attack of the Diff-PGD paper, and AdvCam."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from physpatch.attacks.base import AttackBatch, AttackOutput, AuxiliaryNetworks
from physpatch.attacks.config import AttackConfig
from physpatch.attacks.diff_pgd import DiffPGDConfig, run_diff_pgd
from physpatch.attacks.norms import scale_to_unit_norm
from physpatch.losses.style import (
    StyleReference,
    compute_total_variation,
    select_content_features,
)
from physpatch.optim import ElementwiseAdam, compute_gradient

LEARNING_RATE = 0.01
STYLE_WEIGHT = 4000**2  # The authors' code applies its weight of 4000 inside the squared error.
TOTAL_VARIATION_WEIGHT = 10
# Above this margin, in logits, the weight of AdvCam's adversarial gradient decays to zero.
SUFFICIENT_MARGIN = 5


class StyleConfig(DiffPGDConfig):
    """Style transfer for `style_steps` Adam steps, followed by Diff-rPGD."""

    method: str = "style"
    style_steps: int = Field(default=100, ge=1)

    uses_style = True
    default_ddim_steps = 10
    default_k = 2
    outputs = (*DiffPGDConfig.outputs, "styled")
    notes = (
        *DiffPGDConfig.notes,
        "styled/ is the output of the style transfer, from which the perturbation is measured. "
        "The paper reports purified/ as the result of this attack.",
    )

    @classmethod
    def get_paper_defaults(cls, has_mask: bool) -> dict[str, Any]:
        return cls.paper_defaults | {"k": 2, "style_steps": 300}


class AdvCamConfig(AttackConfig):
    """AdvCam (Duan et al., 2020), which has no perturbation budget."""

    method: str = "advcam"
    style_steps: int = Field(default=100, ge=1)

    uses_style = True
    paper_defaults: ClassVar[dict[str, Any]] = {"style_steps": 300}

    @property
    def summary(self) -> str:
        return f"unbounded, {self.style_steps} steps"


class StyleTransferLoss:
    """The content loss against the clean images plus the style loss inside their masks."""

    def __init__(self, batch: AttackBatch, style: StyleReference) -> None:
        self._style = style
        self._mask = batch.mask
        self._content_features = select_content_features(style.extract_features(batch.images))

    def __call__(self, images: Tensor) -> Tensor:
        """Return the scalar loss of `(B, 3, H, W)` images, summed over the batch."""
        losses, style_losses = self._style.compute_losses(
            images, self._content_features, self._mask
        )
        for style_loss in style_losses:
            losses = losses + STYLE_WEIGHT * style_loss
        return losses.sum()


def run_style_attack(
    batch: AttackBatch, config: StyleConfig, networks: AuxiliaryNetworks
) -> AttackOutput:
    """Transfer the style without querying the model, then run Diff-rPGD from the result."""
    assert networks.style
    style_loss = StyleTransferLoss(batch, networks.style)
    styled = _optimize_images(
        batch, lambda images: compute_gradient(style_loss, images), config.style_steps
    )
    output = run_diff_pgd(
        replace(batch, images=styled), config, networks, batch.compute_image_seeds()
    )
    return replace(output, extra_images=output.extra_images | {"styled": styled})


def run_advcam(
    batch: AttackBatch, config: AdvCamConfig, networks: AuxiliaryNetworks
) -> AttackOutput:
    """Jointly minimise the style, content, total variation and adversarial losses."""
    assert networks.style
    style_loss = StyleTransferLoss(batch, networks.style)
    adversarial = _optimize_images(
        batch,
        lambda images: _compute_advcam_gradient(images, batch, style_loss),
        config.style_steps,
    )
    batch.model.require_finite_passes()
    return AttackOutput(adversarial, step_counts=torch.full_like(batch.labels, config.style_steps))


@torch.enable_grad()
def _compute_advcam_gradient(
    images: Tensor, batch: AttackBatch, style_loss: StyleTransferLoss
) -> Tensor:
    """Return a weighted sum of the l2-normalised appearance and adversarial gradients.

    They are normalised because no fixed loss weight suits every feature extractor and model.
    """
    images = images.detach().requires_grad_()
    appearance_loss = style_loss(images) + (
        TOTAL_VARIATION_WEIGHT * len(batch) * compute_total_variation(images)
    )
    attack_losses = batch.compute_image_losses(images)
    (appearance_gradient,) = torch.autograd.grad(appearance_loss, images)
    (attack_gradient,) = torch.autograd.grad(attack_losses.sum(), images)

    appearance_direction = scale_to_unit_norm("l2", batch.apply_mask(appearance_gradient))
    attack_direction = scale_to_unit_norm("l2", batch.apply_mask(attack_gradient))
    attack_weights = F.sigmoid(SUFFICIENT_MARGIN + attack_losses.detach()).reshape(-1, 1, 1, 1)
    return appearance_direction + attack_weights * attack_direction


def _optimize_images(
    batch: AttackBatch, gradient_function: Callable[[Tensor], Tensor], step_count: int
) -> Tensor:
    """Run Adam on the editable pixels of `batch.images`, and quantise the result to 8 bits."""
    images = batch.images.clone()
    # `torch.optim.Adam` rounds differently, which would change the saved files for a given seed.
    optimizer = ElementwiseAdam([images], lr=LEARNING_RATE)
    for _ in range(step_count):
        images.grad = batch.apply_mask(gradient_function(images))
        optimizer.step()
        images.clamp_(0, 1)
    return (images * 255).round() / 255
