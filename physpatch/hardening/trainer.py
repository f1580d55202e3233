"""Adversarial patch training of a classifier, on Accelerate."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from physpatch.attacks.live_model import LiveClassifier
from physpatch.hardening.adversary import PatchAdversary

# Patching half of each batch, not all of it, saves a third of the time and costs less accuracy.
PATCHED_FRACTION = 0.5
MIN_PATCHED_COUNT = 16  # A smaller batch is patched whole, or its bank would adapt too slowly.
WEIGHT_DECAY = 0.05
WARMUP_FRACTION = 0.05
EMA_FRACTION = 0.1  # The average of the weights spans about this fraction of the steps.
MAX_GRADIENT_NORM = 5
# The default learning rate is `BASE_LEARNING_RATE` at these values. It scales with the square root
# of a larger batch size, and inversely with that of the parameter count.
BASE_LEARNING_RATE = 0.003
BASE_PARAMETER_COUNT = 150_000
BASE_BATCH_SIZE = 32
MAX_LEARNING_RATE = 0.005

AdversaryFactory = Callable[[nn.Module], PatchAdversary]


def compute_learning_rate(network: nn.Module, total_batch_size: int) -> float:
    """Return the default peak learning rate: about 3e-3 for a small CNN, and 3e-4 for ResNet-18."""
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    ratio = max(total_batch_size / BASE_BATCH_SIZE, 1) * BASE_PARAMETER_COUNT / parameter_count
    return min(BASE_LEARNING_RATE * math.sqrt(ratio), MAX_LEARNING_RATE)


class _LogitModule(nn.Module):
    """Returns the logits of `network`, from before any output activation that it has."""

    def __init__(self, network: nn.Module, example_images: Tensor) -> None:
        super().__init__()
        self.network = network
        self._classifier = LiveClassifier(network)
        with self._classifier.use_evaluation_mode():
            self._classifier.prepare_gradients(example_images)

    def forward(self, images: Tensor) -> Tensor:
        return self._classifier(images)


class AdversarialTrainer:
    """Fine-tunes a copy of `network` on clean and patched images, and averages its weights.

    Args:
        accelerator: An `accelerate.Accelerator`, which synchronises the processes' gradients.
        network: A classifier of `(B, 3, H, W)` images in [0, 1].
        example_images: A batch on the training device, for the gradient check.
        total_steps: The length of the cosine schedule.
    """

    def __init__(
        self,
        accelerator: Any,
        network: nn.Module,
        example_images: Tensor,
        create_adversary: AdversaryFactory,
        *,
        learning_rate: float,
        total_steps: int,
    ) -> None:
        self._accelerator = accelerator
        self._learning_rate = learning_rate
        self._total_steps = total_steps
        self.step_count = 0
        self._network = copy.deepcopy(network).to(example_images.device, torch.float32)
        self._network.requires_grad_().train()
        ema_decay = max(1 - 1 / (EMA_FRACTION * total_steps), 0)
        self._ema = AveragedModel(
            self._network, multi_avg_fn=get_ema_multi_avg_fn(ema_decay), use_buffers=True
        )
        self._adversary = create_adversary(self._network)
        optimizer = torch.optim.AdamW(self._network.parameters(), weight_decay=WEIGHT_DECAY)
        self._model, self._optimizer = accelerator.prepare(
            _LogitModule(self._network, example_images), optimizer
        )

    @property
    def averaged_network(self) -> nn.Module:
        """The EMA of the weights, which is more accurate and more robust than the last iterate."""
        return self._ema.module.eval()

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        """Train on one batch and on a patched copy of part of it, and return the detached loss."""
        patched_count = max(math.ceil(PATCHED_FRACTION * len(images)), MIN_PATCHED_COUNT)
        with self._accelerator.autocast():
            patched_images = self._adversary(images[:patched_count], labels[:patched_count])
        logits = self._model(torch.cat([images, patched_images]))
        loss = F.cross_entropy(logits, torch.cat([labels, labels[:patched_count]]))
        self._optimizer.zero_grad()
        self._accelerator.backward(loss)
        self._accelerator.clip_grad_norm_(self._network.parameters(), MAX_GRADIENT_NORM)
        self._optimizer.param_groups[0]["lr"] = self._compute_scheduled_rate()
        self._optimizer.step()
        self._ema.update_parameters(self._network)
        self.step_count += 1
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        return {
            "step_count": self.step_count,
            "network": self._network.state_dict(),
            "ema": self._ema.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "adversary": self._adversary.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step_count = state["step_count"]
        self._network.load_state_dict(state["network"])
        self._ema.load_state_dict(state["ema"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._adversary.load_state_dict(state["adversary"])

    def _compute_scheduled_rate(self) -> float:
        warmup_factor = min((self.step_count + 1) / (WARMUP_FRACTION * self._total_steps), 1)
        cosine_factor = (1 + math.cos(math.pi * self.step_count / self._total_steps)) / 2
        return self._learning_rate * warmup_factor * cosine_factor
