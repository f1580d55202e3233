"""The resumable training loop of `harden`, in one process or under `accelerate launch`."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from physpatch.config import HardeningSettings
from physpatch.errors import UserError, format_option
from physpatch.hardening.data import ImageSplit
from physpatch.hardening.trainer import AdversarialTrainer, AdversaryFactory, compute_learning_rate
from physpatch.io.checkpoints import read_checkpoint, write_checkpoint
from physpatch.progress import track_progress
from physpatch.rng import make_generator, preserve_rng_state

log = logging.getLogger(__name__)

# A small dataset gets small batches, and is repeated to fill an epoch of `MIN_EPOCH_STEPS`.
BATCH_SIZE_RANGE = 8, 32
MIN_EPOCH_STEPS = 48
# A network memorises a dataset of at most `MAX_SMALL_IMAGE_COUNT` images, and few patches converge
# in its few steps. These settings vary the framing, keep the patches close to crops of the batch's
# images, and raise the learning rate.
MAX_SMALL_IMAGE_COUNT = MIN_EPOCH_STEPS * BATCH_SIZE_RANGE[0]
SMALL_DATASET_ADVERSARY = {
    "zoom": (1, 1.3),
    "step_size": 0.06,
    "reset_probability": 0.15,
    "reset_to_images": True,
}
SMALL_DATASET_RATE_FACTOR = 1.75
MAX_SHIFT = 0.06  # Each batch is translated by up to this fraction of its short side.
CHECKPOINT_INTERVAL_S = 30


@dataclass(frozen=True)
class TrainingPlan:
    """The user's settings, and the schedule that follows from them and from the dataset's size."""

    settings: HardeningSettings
    batch_size: int
    learning_rate: float
    process_count: int
    total_steps: int
    adversary_options: Mapping[str, Any]  # keywords of `PatchAdversary`

    @classmethod
    def from_settings(
        cls, settings: HardeningSettings, network: nn.Module, image_count: int, process_count: int
    ) -> Self:
        min_size, max_size = BATCH_SIZE_RANGE
        default_size = min(
            max(image_count // (MIN_EPOCH_STEPS * process_count), min_size), max_size
        )
        batch_size = settings.batch_size or default_size
        total_batch_size = batch_size * process_count
        epoch_steps = max(math.ceil(image_count / total_batch_size), MIN_EPOCH_STEPS)
        is_small = image_count <= MAX_SMALL_IMAGE_COUNT
        rate_factor = SMALL_DATASET_RATE_FACTOR if is_small else 1
        default_rate = rate_factor * compute_learning_rate(network, total_batch_size)
        return cls(
            settings=settings,
            batch_size=batch_size,
            learning_rate=settings.learning_rate or default_rate,
            process_count=process_count,
            total_steps=settings.epochs * epoch_steps,
            adversary_options=SMALL_DATASET_ADVERSARY if is_small else {},
        )

    @property
    def resolved_settings(self) -> HardeningSettings:
        """`settings` with the derived defaults filled in, as a result records them."""
        resolved = {"batch_size": self.batch_size, "learning_rate": self.learning_rate}
        return self.settings.model_copy(update=resolved)


def train_network(
    network: nn.Module,
    split: ImageSplit,
    plan: TrainingPlan,
    create_adversary: AdversaryFactory,
    checkpoint_file: Path,
) -> nn.Module:
    """Return a hardened copy of `network`, continuing from `checkpoint_file` if that exists."""
    with _create_accelerator(split.model.device, plan.process_count) as accelerator:
        rank = accelerator.process_index
        example_images, _ = split.read_batch(_select_batch(len(split), plan, 0, rank))
        trainer = AdversarialTrainer(
            accelerator,
            network,
            example_images,
            create_adversary,
            learning_rate=plan.learning_rate,
            total_steps=plan.total_steps,
        )
        if checkpoint_file.exists():
            trainer.load_state_dict(read_checkpoint(checkpoint_file))
            log.info("Resuming after step %d of %d.", trainer.step_count, plan.total_steps)
        accelerator.wait_for_everyone()  # All processes must resume from the same checkpoint.

        last_checkpoint_time = time.perf_counter()
        for step in track_progress(range(trainer.step_count, plan.total_steps), "Training"):
            images, labels = split.read_batch(_select_batch(len(split), plan, step, rank))
            # Seeding each step makes dropout independent of where the training was resumed.
            with preserve_rng_state(make_generator(plan.settings.seed, step, rank).initial_seed()):
                loss = trainer.step(_shift_randomly(images), labels)
            is_last_step = trainer.step_count == plan.total_steps
            if is_last_step or time.perf_counter() - last_checkpoint_time > CHECKPOINT_INTERVAL_S:
                _require_finite_loss(loss, plan)
                if accelerator.is_main_process:
                    write_checkpoint(checkpoint_file, trainer.state_dict())
                last_checkpoint_time = time.perf_counter()
        return trainer.averaged_network


@contextmanager
def _create_accelerator(device: torch.device, process_count: int) -> Iterator[Any]:
    """Yield an `Accelerator`, and leave its process-wide state as it was found."""
    from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
    from accelerate.state import AcceleratorState

    had_process_state = bool(PartialState._shared_state)
    had_accelerator_state = bool(AcceleratorState._shared_state)
    try:
        yield Accelerator(
            device_placement=False,
            cpu=process_count > 1 and device.type == "cpu",
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
        )
    finally:
        if not had_accelerator_state:
            AcceleratorState._reset_state(reset_partial_state=not had_process_state)


def _select_batch(image_count: int, plan: TrainingPlan, step: int, rank: int) -> Tensor:
    """Return one process's image indices, from a sequence of random permutations."""
    start = (step * plan.process_count + rank) * plan.batch_size
    positions = (
        divmod(position, image_count) for position in range(start, start + plan.batch_size)
    )
    return torch.stack(
        [
            _get_permutation(image_count, plan.settings.seed, cycle)[index]
            for cycle, index in positions
        ]
    )


@lru_cache(2)
def _get_permutation(image_count: int, seed: int, cycle: int) -> Tensor:
    return torch.randperm(image_count, generator=make_generator(seed, "order", cycle))


def _shift_randomly(images: Tensor) -> Tensor:
    """Translate a batch. Unlike a flip, a small translation changes no class."""
    height, width = images.shape[2:]
    max_shift_px = round(MAX_SHIFT * min(height, width))
    top, left = torch.randint(2 * max_shift_px + 1, (2,)).tolist()
    padded = F.pad(images, [max_shift_px] * 4, "replicate")
    return padded[..., top : top + height, left : left + width]


def _require_finite_loss(loss: Tensor, plan: TrainingPlan) -> None:
    if not loss.cpu().isfinite():
        raise UserError(
            f"The training diverged at {format_option('learning_rate', plan.learning_rate)}.\n"
            f"Use a lower value, and a new directory for {format_option('out')}."
        )
