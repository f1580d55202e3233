"""One `harden` job: validate the inputs, train, save the weights, attack them and report."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from physpatch.config import VERSION, HardeningSettings
from physpatch.errors import UserError, format_option
from physpatch.hardening.accuracy_limit import select_weights
from physpatch.hardening.adaptive_attack import (
    AdaptiveAttack,
    find_critical_area,
    list_attack_scales,
)
from physpatch.hardening.adversary import PatchAdversary
from physpatch.hardening.data import ImageSplit
from physpatch.hardening.training import TrainingPlan, train_network
from physpatch.io.datasets import DatasetItem
from physpatch.io.files import write_atomically
from physpatch.io.fingerprints import compute_checksum
from physpatch.io.jobs import Job, join_process_group
from physpatch.models.base import CHECK_PHOTO_COUNT
from physpatch.models.classifier import Classifier
from physpatch.models.ensemble import Ensemble
from physpatch.models.loaders.state_dict import has_replaceable_weights, replace_weights
from physpatch.models.manifest import build_model_manifest
from physpatch.objectives.registry import validate_normalization
from physpatch.progress import track_progress
from physpatch.reporting.hardening import collect_hardening_notes, format_audit_commands
from physpatch.reporting.pages import render_page
from physpatch.reporting.plots import plot_hardening
from physpatch.rng import make_generator
from physpatch.runs.datasets.labels import require_accuracy_above_chance, resolve_labels
from physpatch.schemas.hardening import (
    CLASSES_FILENAME,
    REPORT_FILENAME,
    RESULTS_FILENAME,
    WEIGHTS_FILENAME,
    AreaPoint,
    HardeningResult,
)

CHECKPOINT_FILENAME = "training.pt"
# The attack's time is proportional to its classes' total pixels, so a large input gets few classes.
ATTACK_PIXELS = 32 * 48**2
ATTACK_CLASS_RANGE = 6, 32
MAX_IMAGES_PER_CLASS = 16


def require_trainable(model: Ensemble) -> None:
    """Raise `UserError` unless `model` is a single-label PyTorch classifier and nothing else."""
    member = model.members[0]
    hint = "Add physpatch.PatchAdversary to its training code instead."
    if len(model.members) > 1:
        description, hint = "part of an ensemble", "Harden each model separately."
    elif member.task == "detect":
        description = "a detector"
    elif not has_replaceable_weights(member.spec):
        description = "an exported file"
        hint = f"Pass the PyTorch model that it was exported from. Or: {hint}"
    elif member.task != "classify":
        description = "a multi-label classifier"
    elif not isinstance(member, Classifier):
        description = "behind a defence or a surrogate"
        hint = f"Omit {format_option('defence')} and {format_option('surrogate')}."
    else:
        return
    raise UserError(f"{member.name} is {description}, which harden cannot train.\n{hint}")


class HardeningRunner:
    """Hardens a model that has passed `require_trainable`. The constructor writes nothing.

    Args:
        model_options: The keywords that loaded `model`, for the suggested audit commands.
    """

    def __init__(
        self,
        model: Ensemble,
        training_items: Sequence[DatasetItem],
        validation_items: Sequence[DatasetItem],
        settings: HardeningSettings,
        directory: Path,
        model_options: Mapping[str, Any],
    ) -> None:
        self._model, mapping = resolve_labels([*training_items, *validation_items], model)
        self._uses_dataset_names = self._model.classes != model.classes
        self._model_options = model_options
        self._spec = model.members[0].spec
        self._network = self._spec.build_network()
        if not any(parameter.is_floating_point() for parameter in self._network.parameters()):
            raise UserError(f"{model.names[0]} has no weights to train.\nPass a trainable network.")

        self._validation = ImageSplit.from_items(
            validation_items, self._model, mapping, "Reading the validation images"
        )
        self._check_images = self._check_model()
        self._original = model.members[0].prepare_gradients(self._check_images)
        self._accuracy_before = self._validation.measure_accuracy(self._original.predict)
        require_accuracy_above_chance(self._accuracy_before, len(model.classes))
        self._training = ImageSplit.from_items(
            training_items,
            self._model,
            mapping,
            "Reading the training images",
            set(self._validation.checksums),
        )
        self._attacked_classes = self._select_attacked_classes()

        process_count = join_process_group().num_processes
        self._plan = TrainingPlan.from_settings(
            settings, self._network, len(self._training), process_count
        )
        manifest = build_model_manifest(model) | {
            "settings": self._plan.resolved_settings.model_dump(),
            "process count": process_count,
            "images": [
                compute_checksum(split.checksums, split.labels)
                for split in (self._training, self._validation)
            ],
        }
        self._job = Job(directory, manifest)

    def run_job(self) -> HardeningResult:
        """Do the work that the directory still lacks, and return the stored result."""
        directory, process_group = self._job.directory, self._job.process_group
        with self._job.lock():
            is_finished = (directory / RESULTS_FILENAME).exists()
            process_group.wait_for_everyone()
            if not is_finished:
                checkpoint_file = self._job.progress_directory / CHECKPOINT_FILENAME
                plan = self._plan
                create_adversary = partial(
                    PatchAdversary,
                    scale=plan.settings.scale,
                    seed=plan.settings.seed,
                    **plan.adversary_options,
                )
                trained_network = train_network(
                    self._network, self._training, plan, create_adversary, checkpoint_file
                )
                if process_group.is_main_process:
                    self._save_result(self._evaluate_weights(self._save_weights(trained_network)))
                    checkpoint_file.unlink()
            process_group.wait_for_everyone()
        document = json.loads((directory / RESULTS_FILENAME).read_bytes())
        return HardeningResult.model_validate(document | {"folder": directory})

    def _check_model(self) -> Tensor:
        """Check the normalisation on a sample of the validation images, and return the sample."""
        order = torch.randperm(len(self._validation), generator=make_generator("check"))
        images, labels = self._validation.read_batch(order[:CHECK_PHOTO_COUNT])
        validate_normalization(self._model, images, labels)
        return images

    def _select_attacked_classes(self) -> Tensor:
        """Return a random sample of the classes that both splits have."""
        classes: Tensor = self._validation.labels.unique()
        classes = classes[torch.isin(classes, self._training.labels)]
        if not len(classes):
            raise UserError(
                f"No class of {format_option('validation')} has a training image that is not also "
                "a validation image.\nSplit the images of each class between the two datasets."
            )
        min_count, max_count = ATTACK_CLASS_RANGE
        count = ATTACK_PIXELS // math.prod(self._model.preprocessing.size)
        order = torch.randperm(len(classes), generator=make_generator("attacked classes"))
        return classes[order[: min(max(count, min_count), max_count)]]

    def _save_weights(self, trained_network: torch.nn.Module) -> float:
        """Write the weights that meet the accuracy limit, and return their interpolation."""
        min_accuracy = self._accuracy_before.success_rate - self._plan.settings.max_accuracy_drop
        state, fraction = select_weights(
            self._spec, trained_network, self._validation, min_accuracy
        )
        self._job.write_file(WEIGHTS_FILENAME, save(state))
        return fraction

    def _evaluate_weights(self, interpolation: float) -> HardeningResult:
        directory, device = self._job.directory, self._model.device
        hardened = Classifier(replace_weights(self._spec, directory / WEIGHTS_FILENAME), device)
        curve = self._measure_curve(hardened.prepare_gradients(self._check_images))
        hardened_options: dict[str, Any] = {"weights": directory / WEIGHTS_FILENAME}
        model_options = dict(self._model_options)
        if self._uses_dataset_names:
            class_names = "".join(f"{name}\n" for name in self._model.classes.descriptions)
            model_options["classes"] = self._job.write_file(CLASSES_FILENAME, class_names.encode())
        result = HardeningResult(
            folder=directory,
            physpatch_version=VERSION,
            models=Ensemble([self._original, hardened], device).identities,
            settings=self._plan.resolved_settings,
            steps=self._plan.total_steps,
            accuracy_before=self._accuracy_before,
            accuracy_after=self._validation.measure_accuracy(hardened.predict),
            interpolation=interpolation,
            area_before=find_critical_area([(point.area, point.before) for point in curve]),
            area_after=find_critical_area([(point.area, point.strongest_after) for point in curve]),
            is_gradient_masked=any(point.is_gradient_masked for point in curve),
            attacked_class_count=len(self._attacked_classes),
            curve=curve,
            audit_commands=format_audit_commands(model_options, model_options | hardened_options),
            notes=[],
        )
        unreadable_files = [*self._training.unreadable_files, *self._validation.unreadable_files]
        notes = collect_hardening_notes(
            result,
            missing_class_count=len(self._model.classes) - len(self._training.labels.unique()),
            excluded_count=self._training.excluded_count,
            unreadable_files=unreadable_files,
        )
        return result.model_copy(update={"notes": notes})

    def _measure_curve(self, hardened: Classifier) -> list[AreaPoint]:
        settings, classes = self._plan.settings, self._attacked_classes
        create_attack = partial(
            AdaptiveAttack,
            classes.to(self._model.device),
            [_read_class_sample(self._training, label) for label in classes],
            [_read_class_sample(self._validation, label) for label in classes],
            seed=settings.seed,
        )
        return [
            create_attack(scale).compare_models(self._original, hardened)
            for scale in track_progress(list_attack_scales(settings.scale), "Attacking both models")
        ]

    def _save_result(self, result: HardeningResult) -> None:
        report = render_page(
            "hardening.html", result=result, models=result.models, plots=plot_hardening(result)
        )
        self._job.write_file(REPORT_FILENAME, report.encode())
        write_atomically(result.folder / RESULTS_FILENAME, result.to_json())


def _read_class_sample(split: ImageSplit, label: Tensor) -> Tensor:
    """Return up to `MAX_IMAGES_PER_CLASS` evenly spaced images of one class."""
    indices = (split.labels == label).nonzero()[:, 0]
    images, _ = split.read_batch(indices[:: math.ceil(len(indices) / MAX_IMAGES_PER_CLASS)])
    return images
