"""The simulated score of a patch on a stream of dataset images, each of which is one trial."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Any

import torch
from torch import Tensor

from physpatch.eot.backgrounds import Background
from physpatch.eot.params import TransformParams
from physpatch.eot.pipeline import EOTPipeline, ViewObjects
from physpatch.eot.printer import use_typical_print
from physpatch.eot.visibility import compute_occluded_fractions
from physpatch.imaging.artwork import Artwork
from physpatch.models.base import ModelInputs
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import Objective, compute_margins, is_adversarial
from physpatch.objectives.predictions import create_class_label, create_objective_record
from physpatch.objectives.registry import create_task_objective
from physpatch.patch import scoring
from physpatch.patch.examples import EXAMPLE_COUNT, Example, render_examples
from physpatch.patch.problem import compute_view_margins, map_view_batches, prepare_patch
from physpatch.runs.datasets.reader import CleanPass
from physpatch.schemas.records import Rate
from physpatch.schemas.runs import (
    ClassRate,
    Controls,
    DatasetRecord,
    ModelReference,
    SimulatedScore,
)

MAX_CONTROL_IMAGES = 200

EOTFactory = Callable[[Sequence[Background]], EOTPipeline]


@dataclass
class RunningRate:
    """The sum of each image's fraction of successful views."""

    total: float = 0
    count: int = 0

    def add_outcomes(self, outcomes: Tensor) -> None:
        """Add `(images, views)` outcomes."""
        self.total += float(outcomes.double().mean(1).sum())
        self.count += len(outcomes)

    def to_rate(self) -> Rate:
        return Rate.from_counts(round(self.total, 6), self.count)


@dataclass
class _Totals:
    patch: RunningRate = field(default_factory=RunningRate)
    untargeted: RunningRate = field(default_factory=RunningRate)
    control: RunningRate = field(default_factory=RunningRate)
    clean: RunningRate = field(default_factory=RunningRate)
    occlusion: RunningRate = field(default_factory=RunningRate)
    by_member: dict[int, RunningRate] = field(default_factory=partial(defaultdict, RunningRate))
    by_class: dict[int, RunningRate] = field(default_factory=partial(defaultdict, RunningRate))


class DatasetScorer:
    """Accumulates the rates of a patch and its controls in shared views, one batch at a time.

    Args:
        control: The image whose rate is `Controls.artwork`.
        image_count: About how many images will be added. A few images get several views each.

    Attributes:
        examples: The first view of the first images.
    """

    def __init__(
        self,
        patch: Artwork,
        control: Artwork,
        model: Ensemble,
        objective: Objective[Any],
        *,
        create_eot: EOTFactory,
        generator: torch.Generator,
        image_count: int,
    ) -> None:
        self._patch = patch
        self._control = control
        self._model = model
        self._objective = objective
        self._create_eot = create_eot
        self._generator = generator
        self._views_per_image = math.ceil(scoring.SCORED_VIEWS / image_count)
        self._totals = _Totals()
        self.examples: list[Example] = []

    def add_batch(self, backgrounds: Sequence[Background]) -> None:
        """Score `backgrounds`, which must have labels."""
        model, totals = self._model, self._totals
        eot = self._create_eot(backgrounds)
        photo_index = torch.arange(len(backgrounds)).repeat_interleave(self._views_per_image)
        views = eot.sampler.sample(len(photo_index), self._generator, photo_index)
        views = use_typical_print(views, eot.ranges)
        patch_rgba = prepare_patch(self._patch, eot, model)

        batches = map_view_batches(self._evaluate_batch, model, eot, patch_rgba, views)
        outcomes = torch.cat(batches, 1).cpu().unflatten(1, (len(backgrounds), -1))
        member_successes, errors = outcomes[:-1], outcomes[-1]
        successes = member_successes.all(0)
        totals.patch.add_outcomes(successes)
        totals.untargeted.add_outcomes(errors)
        for member_index, member_outcomes in enumerate(member_successes):
            totals.by_member[member_index].add_outcomes(member_outcomes)
        for background, image_outcomes in zip(backgrounds, successes.split(1), strict=True):
            assert background.label is not None
            totals.by_class[background.label].add_outcomes(image_outcomes)
        fractions = compute_occluded_fractions(eot, self._patch, views)
        totals.occlusion.add_outcomes(fractions[~fractions.isnan(), None])

        if totals.control.count < MAX_CONTROL_IMAGES:
            self._add_control(totals.control, eot, prepare_patch(self._control, eot, model), views)
            self._add_control(totals.clean, eot, None, views)
        if len(self.examples) < EXAMPLE_COUNT // 2:
            first_views = views[:: self._views_per_image]
            self.examples += render_examples(model, self._objective, eot, patch_rgba, first_views)

    def compute_score(
        self, clean_pass: CleanPass, dataset: DatasetRecord, models: list[ModelReference]
    ) -> SimulatedScore:
        """Return the score of the images so far. `clean_pass` supplies the clean accuracies."""
        totals = self._totals
        occlusion = totals.occlusion.to_rate() if totals.occlusion.count else None
        is_targeted = self._objective.target is not None
        return SimulatedScore(
            **dict(totals.patch.to_rate()),
            made=date.today(),
            aim=create_objective_record(self._objective, self._model.classes),
            controls=Controls(
                bare=totals.clean.to_rate(),
                artwork=totals.control.to_rate(),
                clean_accuracy=clean_pass.accuracy,
            ),
            per_model=[rate.to_rate() for rate in totals.by_member.values()],
            dataset=dataset,
            per_class=self._compute_class_rates(clean_pass.outcomes),
            occluded_fraction=round(occlusion.success_rate, 3) if occlusion else None,
            any_wrong=totals.untargeted.to_rate() if is_targeted else None,
            notes=[],
            models=models,
        )

    def _evaluate_batch(self, inputs: ModelInputs, objects: ViewObjects) -> Tensor:
        """Return `(models + 1, B)` outcomes: each member's success, then the untargeted one."""
        outputs = self._model.predict(inputs)
        objective = objects.bind_objective(self._objective)
        untargeted_objective = create_task_objective(self._model.task, objective.label)
        errors = is_adversarial(objects.bind_objective(untargeted_objective), outputs)
        return torch.cat([compute_margins(objective, outputs) > 0, errors[None]])

    def _add_control(
        self, rate: RunningRate, eot: EOTPipeline, rgba: Tensor | None, views: TransformParams
    ) -> None:
        margins = compute_view_margins(self._model, self._objective, eot, rgba, views)
        rate.add_outcomes(margins.view(-1, self._views_per_image) > 0)

    def _compute_class_rates(self, outcomes: Counter[tuple[int, bool]]) -> list[ClassRate]:
        """Return the rate of each class that has a clean outcome, the highest first."""
        rates = []
        for label in sorted({label for label, _ in outcomes}):
            correct_count = outcomes[label, True]
            rates.append(
                ClassRate(
                    **dict(self._totals.by_class[label].to_rate()),
                    label=create_class_label(label, self._model.classes),
                    clean_accuracy=Rate.from_counts(
                        correct_count, correct_count + outcomes[label, False]
                    ),
                )
            )
        return sorted(rates, key=lambda rate: (-rate.success_rate, -rate.n))
