import torch
from torch import nn

import physpatch
from physpatch.hardening import adaptive_attack
from physpatch.hardening.adaptive_attack import AdaptiveAttack

SIDE_PX = 24


class RedDetector(nn.Module):
    """Predicts class 1 if the red excess of some 6 px window is above `threshold`.

    Below `dead_zone`, the gradient is 0.
    """

    def __init__(self, threshold, dead_zone):
        super().__init__()
        self.threshold = threshold
        self.dead_zone = dead_zone

    def forward(self, images):
        excess = images[:, :1] - images[:, 1:].mean(1, keepdim=True)
        peak = nn.functional.avg_pool2d(excess, 6, stride=1).amax((1, 2, 3))
        logit = 10 * (peak.clamp_min(self.dead_zone) - self.threshold)
        return torch.stack([-logit, logit], 1)


def test_attack_on_hardened_model_starts_from_original_models_patch(monkeypatch):
    """No other initial patch is red enough to have a gradient on the second model."""
    monkeypatch.setattr(adaptive_attack, "MIN_SCORED_VIEWS", 24)
    monkeypatch.setattr(adaptive_attack, "FINAL_STEPS", 10)
    images = [torch.full((4, 3, SIDE_PX, SIDE_PX), 0.5)]
    original, hardened = (
        physpatch.load_model(RedDetector(0.5, dead_zone), input_size=SIDE_PX).members[0]
        for dead_zone in (-1, 0.48)
    )
    attack = AdaptiveAttack(torch.tensor([0]), images, images, scale=0.5, seed=0)
    point = attack.compare_models(original, hardened)
    assert point.control_after.success_rate == 0
    assert point.after.success_rate > 0.8
