"""AutoAttack (Croce and Hein, 2020) from the pyautoattack package, as a baseline."""

from importlib.util import find_spec

import torch
from torch import Tensor

from physpatch.attacks.base import AttackBatch, AttackOutput, AuxiliaryNetworks
from physpatch.attacks.config import SingleNormConfig
from physpatch.attacks.norms import project_delta, quantize_delta
from physpatch.errors import UserError, format_option
from physpatch.rng import preserve_rng_state

MIN_CLASSES_FOR_TARGETED_APGD = 4  # Its DLR loss uses the four largest logits.


class AutoAttackConfig(SingleNormConfig):
    """The standard, untargeted AutoAttack suite."""

    method: str = "autoattack"

    @property
    def model_pass_count(self) -> int:
        # APGD succeeds on most images. A robust image takes about 20 times as many passes.
        return 300

    def validate_requirements(self, is_targeted: bool) -> None:
        if is_targeted:
            raise UserError(
                f"AutoAttack is untargeted, but {format_option('target')} is set.\n"
                f"Remove {format_option('target')}, or choose another attack."
            )
        if not find_spec("pyautoattack"):
            raise UserError(
                "AutoAttack requires pyautoattack, which is not installed.\n"
                'In the physpatch checkout, run: pip install ".[compare]"'
            )


def run_autoattack(
    batch: AttackBatch, config: AutoAttackConfig, networks: AuxiliaryNetworks
) -> AttackOutput:
    """Run the suite in float32 on one image at a time, so that each image has its own seed."""
    import pyautoattack

    ((norm, epsilon),) = config.budgets.items()
    class_count = len(batch.model.classes)

    def compute_mean_logits(images: Tensor) -> Tensor:
        return torch.stack(batch.model.forward(images, "precise")).mean(0)

    adversarial_images = []
    for image, label, seed in zip(
        batch.images, batch.labels, batch.compute_image_seeds(), strict=True
    ):
        suite = pyautoattack.AutoAttack(
            compute_mean_logits, eps=epsilon, norm=norm.title(), seed=seed, device=image.device
        )
        for targeted_attack in suite.apgd_targeted, suite.fab:
            targeted_attack.n_target_classes = min(
                targeted_attack.n_target_classes, class_count - 1
            )
        if class_count < MIN_CLASSES_FOR_TARGETED_APGD:
            suite.attacks_to_run.remove("apgd-t")
        with preserve_rng_state(seed):  # pyautoattack reseeds the global generators.
            adversarial_images.append(suite.run_standard_evaluation(image[None], label[None])[0])

    batch.model.require_finite_passes()
    delta = project_delta(norm, torch.cat(adversarial_images) - batch.images, batch.images, epsilon)
    return AttackOutput(
        adversarial=batch.images + quantize_delta(norm, delta, epsilon),
        step_counts=torch.zeros_like(batch.labels),
    )
