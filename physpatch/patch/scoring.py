"""The simulated score of a saved patch: on new EOT views, with every photo weighted equally."""

import math
from dataclasses import replace
from datetime import date
from itertools import compress
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from physpatch.eot.params import TransformParams
from physpatch.eot.pipeline import EOTPipeline, ViewObjects
from physpatch.eot.printer import replace_print, use_typical_print
from physpatch.eot.split import group_duplicates
from physpatch.eot.visibility import compute_occluded_fractions
from physpatch.imaging.artwork import Artwork
from physpatch.models.base import ModelInputs
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.base import Objective, compute_margins
from physpatch.objectives.predictions import (
    compute_confidences,
    create_class_label,
    create_objective_record,
)
from physpatch.objectives.registry import create_objective
from physpatch.patch.examples import Example, render_examples
from physpatch.patch.intervals import compute_empirical_rate, estimate_rate, has_test_split
from physpatch.patch.problem import (
    compute_member_margins,
    compute_view_margins,
    map_view_batches,
    prepare_patch,
)
from physpatch.schemas.records import ClassLabel, Rate
from physpatch.schemas.runs import Controls, ModelReference, PhotoRate, SimulatedScore

SCORED_VIEWS = 128
MIN_VIEWS_PER_PHOTO = 2
CLEAN_ACCURACY_VIEWS = 32

# These views measure the variance between printers.
PRINT_COUNT = 8
VIEWS_PER_PRINT = 3

# This paired t-test checks that the perturbation has any effect.
EFFECT_VIEWS = 24
MIN_EFFECT_T_STATISTIC = 3

# Controls and sweeps are sampled in batches, which stops early once the mean margin is more than
# `EARLY_STOP_STDS` standard deviations from 0.
CONTROL_BATCH_SIZE = 16
MAX_CONTROL_VIEWS = 80
SWEEP_BATCH_SIZE = 4
MAX_SWEEP_VIEWS = 8
EARLY_STOP_STDS = 3

# A sweep value inside the training range reuses this many of the nearest scored views.
NEAREST_SWEEP_VIEWS = 32
SWEEP_TILTS_DEG = 5, 18, 30, 50, 65
SWEEP_EXPOSURES = 0.4, 0.7, 1, 1.3, 1.6

Sweep = list[tuple[float, Rate]]


class PatchScorer:
    """Scores a patch and its controls on one shared set of EOT views.

    Args:
        view_count: The minimum number of views. The default is `SCORED_VIEWS`.
        is_optimized: Whether the patch was optimised on the training photos of `eot`.

    Attributes:
        rate: The attack success rate against all the models at once.
        backgrounds: The scored photos, in their input order.
    """

    def __init__(
        self,
        patch: Artwork,
        eot: EOTPipeline,
        model: Ensemble,
        objective: Objective[Any],
        generator: torch.Generator,
        view_count: int | None = None,
        *,
        is_optimized: bool = True,
    ) -> None:
        self._patch = patch
        self._patch_rgba = prepare_patch(patch, eot, model)
        self._eot = eot
        self._model = model
        self._objective = objective
        self._untargeted_objective = create_objective(model, int(objective.label), None)
        self._objective_record = create_objective_record(objective, model.classes)
        self._is_optimized = is_optimized

        indices = sorted(eot.backgrounds.renderable_indices)
        self.backgrounds = [eot.backgrounds[index] for index in indices]
        self._photo_groups = group_duplicates(self.backgrounds)
        self._is_test = [background.held_out for background in self.backgrounds]

        views = eot.sampler.sample_per_photo(
            view_count or SCORED_VIEWS, MIN_VIEWS_PER_PHOTO, generator.initial_seed()
        )
        self._views = use_typical_print(views, eot.ranges)
        # A photo with a placement shows a marker or an earlier sticker. Removing or shrinking the
        # patch would reveal it, so the clean controls and pose sweeps use only the other photos.
        self._unplaced_views = self._views[~self._views.has_placement]

        self._member_margins, self._untargeted_margins, self._top_classes = self._evaluate_views()
        self._margins = self._member_margins.amin(0)
        self._print_offsets = self._measure_print_offsets(generator)
        self.rate = self._estimate_rate(self._margins)

    def compute_score(
        self,
        artwork: Artwork,
        model_references: list[ModelReference],
        previous: Artwork | None = None,
    ) -> SimulatedScore:
        """Return the full score, with its controls.

        Args:
            artwork: The unmodified artwork.
            model_references: The records of the models, which are stored in the score.
            previous: The previous round's patch, or one that was optimised without the defence.
        """
        occluded_fractions = compute_occluded_fractions(self._eot, self._patch, self._views)
        is_targeted = self._objective.target is not None
        return SimulatedScore(
            **dict(self.rate),
            made=date.today(),
            aim=self._objective_record,
            controls=self._compute_controls(artwork, previous),
            per_model=self._compute_member_rates(),
            per_photo=self._compute_photo_rates(occluded_fractions),
            test_rate=self._compute_test_rate(),
            occluded_fraction=_round_fraction(occluded_fractions.nanmean()),
            any_wrong=self._estimate_rate(self._untargeted_margins) if is_targeted else None,
            taken_for=self._find_modal_wrong_class(),
            notes=[],
            models=model_references,
        )

    def is_attack_effective(self, artwork: Artwork) -> bool:
        """Return whether the perturbation raises the margins, by a paired t-test.

        It must outperform both the artwork and its own negation. A perturbation from useless
        gradients can raise an untargeted margin as any noise does, but so does its negation.
        """
        if artwork.size != self._patch.size:
            artwork = artwork.resize_to_width(self._patch.size[1])
        negated_colors = (2 * artwork.colors - self._patch.colors).clamp(0, 1)
        views = self._views[:EFFECT_VIEWS]
        for control in artwork, replace(artwork, colors=negated_colors):
            control_margins = self._compute_margins(self._prepare_patch(control), views)
            gains = self._margins[:EFFECT_VIEWS] - control_margins
            if not gains.mean() > MIN_EFFECT_T_STATISTIC * gains.std() / math.sqrt(len(gains)):
                return False
        return True

    def compute_sweeps(self) -> dict[str, Sweep]:
        """Return the rate as single EOT parameters vary, within and beyond the training ranges."""
        values_by_parameter: dict[str, list[float]] = {}
        if len(self._unplaced_views):
            values_by_parameter["scale"] = self._compute_sweep_scales()
            values_by_parameter["tilt_deg"] = list(SWEEP_TILTS_DEG)
        values_by_parameter["exposure"] = list(SWEEP_EXPOSURES)
        return {
            parameter: [(value, self._estimate_sweep_rate(parameter, value)) for value in values]
            for parameter, values in values_by_parameter.items()
        }

    def compute_scale_sweep(self, artwork: Artwork) -> Sweep:
        """Return the rate of the unmodified `artwork` at each scale of `compute_sweeps`."""
        if not len(self._unplaced_views):
            return []
        artwork_rgba = self._prepare_patch(artwork)
        return [
            (scale, self._sample_sweep_rate(artwork_rgba, "scale", scale))
            for scale in self._compute_sweep_scales()
        ]

    def render_examples(self) -> list[Example]:
        """Return the first scored views, which are not selected by outcome."""
        return render_examples(
            self._model, self._objective, self._eot, self._patch_rgba, self._views
        )

    def _prepare_patch(self, patch: Artwork) -> Tensor:
        return prepare_patch(patch, self._eot, self._model)

    def _compute_margins(self, patch_rgba: Tensor | None, views: TransformParams) -> Tensor:
        return compute_view_margins(self._model, self._objective, self._eot, patch_rgba, views)

    def _evaluate_views(self) -> tuple[Tensor, Tensor, list[int]]:
        """Return the `(models, views)` margins, the untargeted margins and the top-1 classes."""

        def evaluate_batch(
            inputs: ModelInputs, objects: ViewObjects
        ) -> tuple[Tensor, Tensor, Tensor]:
            outputs = self._model.predict(inputs)
            objective = objects.bind_objective(self._objective)
            untargeted_objective = objects.bind_objective(self._untargeted_objective)
            return (
                compute_margins(objective, outputs),
                compute_margins(untargeted_objective, outputs).amin(0),
                compute_confidences(self._model, outputs).argmax(1),
            )

        batches = map_view_batches(
            evaluate_batch, self._model, self._eot, self._patch_rgba, self._views
        )
        margins, untargeted_margins, top_classes = (
            torch.cat(values, -1).cpu() for values in zip(*batches, strict=True)
        )
        return margins, untargeted_margins, top_classes.tolist()

    def _measure_print_offsets(self, generator: torch.Generator) -> Tensor:
        """Return the change in the mean margin for each of `PRINT_COUNT` random prints."""
        views = self._views[:VIEWS_PER_PRINT]
        prints = self._eot.sampler.sample(PRINT_COUNT, generator, quasi_random=True).split(1)
        print_views = TransformParams.concatenate(
            [replace_print(views, print_params) for print_params in prints]
        )
        print_margins = self._compute_margins(self._patch_rgba, print_views).view(PRINT_COUNT, -1)
        return (print_margins - self._margins[:VIEWS_PER_PRINT]).mean(1)

    def _estimate_rate(self, margins: Tensor) -> Rate:
        return estimate_rate(
            self._eot.sampler.group_by_photo(margins).double().numpy(),
            self._print_offsets.double().numpy(),
            self._photo_groups,
            self._is_test,
            is_optimized=self._is_optimized,
        )

    def _compute_member_rates(self) -> list[Rate]:
        if len(self._member_margins) == 1:
            return [self.rate]
        return [self._estimate_rate(margins) for margins in self._member_margins]

    def _compute_test_rate(self) -> Rate | None:
        if not has_test_split(self._photo_groups, self._is_test):
            return None
        photo_margins = self._eot.sampler.group_by_photo(self._margins)
        return compute_empirical_rate(photo_margins[torch.tensor(self._is_test)])

    def _compute_photo_rates(self, occluded_fractions: Tensor) -> list[PhotoRate]:
        photo_margins = self._eot.sampler.group_by_photo(self._margins)
        photo_fractions = self._eot.sampler.group_by_photo(occluded_fractions)
        return [
            PhotoRate(
                **dict(compute_empirical_rate(margins)),
                file=background.name,
                mean_margin=round(float(margins.mean()), 3),
                occluded_fraction=_round_fraction(fractions.mean()),
                held_out=background.held_out,
                is_infeasible=background.is_infeasible,
            )
            for background, margins, fractions in zip(
                self.backgrounds, photo_margins, photo_fractions, strict=True
            )
        ]

    def _find_modal_wrong_class(self) -> ClassLabel | None:
        """Return the most frequent wrong prediction, or None if there is none or for a detector."""
        is_misclassified = (self._untargeted_margins > 0).tolist()
        wrong_classes = [
            index
            for index in compress(self._top_classes, is_misclassified)
            if index != int(self._objective.label)
        ]
        if not wrong_classes or self._objective_record.hides:
            return None
        return create_class_label(mode(wrong_classes), self._model.classes)

    def _compute_controls(self, artwork: Artwork, previous: Artwork | None) -> Controls:
        # A background with a fingerprint shows the sticker of an earlier round.
        clean_backgrounds = [
            background for background in self.backgrounds if not background.fingerprint
        ]
        is_first_round = len(clean_backgrounds) == len(self.backgrounds)
        undefended_model = self._model.undefended

        previous_rate = undefended_rate = None
        if previous:
            previous_rgba = self._prepare_patch(previous)
            previous_rate = self._sample_control_rate(previous_rgba, self._views)
            if undefended_model and is_first_round:
                views = self._views[:MAX_CONTROL_VIEWS]
                margins = compute_view_margins(
                    undefended_model, self._objective, self._eot, previous_rgba, views
                )
                undefended_rate = compute_empirical_rate(margins)

        accuracy = undefended_accuracy = None
        if undefended_model and len(self._unplaced_views):
            accuracy = self._measure_clean_accuracy(self._model)
            undefended_accuracy = self._measure_clean_accuracy(undefended_model)

        return Controls(
            bare=self._sample_control_rate(None, self._unplaced_views),
            artwork=self._sample_control_rate(self._prepare_patch(artwork), self._views),
            previous=previous_rate,
            undefended=undefended_rate,
            clean_accuracy=Rate.from_outcomes(
                [bool(background.is_correct) for background in clean_backgrounds]
            ),
            accuracy=accuracy,
            undefended_accuracy=undefended_accuracy,
        )

    def _measure_clean_accuracy(self, model: Ensemble) -> Rate:
        """Return the fraction of clean views that every member of `model` predicts correctly."""
        views = self._unplaced_views[:CLEAN_ACCURACY_VIEWS]
        margins = compute_member_margins(model, self._untargeted_objective, self._eot, None, views)
        return Rate.from_outcomes((margins.amax(0) <= 0).tolist())

    def _compute_sweep_scales(self) -> list[float]:
        """Return two scales below the training range, two inside it and one above it."""
        min_scale, max_scale = self._eot.ranges.scale
        scales = (
            0.6 * min_scale,
            0.8 * min_scale,
            0.9 * min_scale + 0.1 * max_scale,
            0.1 * min_scale + 0.9 * max_scale,
            min(1.3 * max_scale, 1),
        )
        return sorted({round(scale, 4) for scale in scales})

    def _estimate_sweep_rate(self, parameter: str, value: float) -> Rate:
        """Return the patch's rate at `value`, reusing the scored views if they bracket it."""
        offsets = getattr(self._views, parameter) - value
        if self._views.has_placement.any() or not offsets.min() <= 0 <= offsets.max():
            return self._sample_sweep_rate(self._patch_rgba, parameter, value)
        nearest_indices = offsets.abs().argsort()[:NEAREST_SWEEP_VIEWS]
        return compute_empirical_rate(self._margins[nearest_indices])

    def _sample_sweep_rate(self, patch_rgba: Tensor, parameter: str, value: float) -> Rate:
        """Return the rate on views in which the EOT `parameter` is fixed at `value`."""
        views = self._unplaced_views if len(self._unplaced_views) else self._views
        views = replace(views, **{parameter: torch.full((len(views),), float(value))})
        return self._sample_rate_sequentially(patch_rgba, views[:MAX_SWEEP_VIEWS], SWEEP_BATCH_SIZE)

    def _sample_control_rate(self, patch_rgba: Tensor | None, views: TransformParams) -> Rate:
        views = views[:MAX_CONTROL_VIEWS]
        return self._sample_rate_sequentially(patch_rgba, views, CONTROL_BATCH_SIZE)

    def _sample_rate_sequentially(
        self, patch_rgba: Tensor | None, views: TransformParams, batch_size: int
    ) -> Rate:
        """Return the rate over batches of `views`, stopping once the outcome is nearly certain."""
        margins = torch.zeros(0)
        for batch in views.split(batch_size):
            margins = torch.cat([margins, self._compute_margins(patch_rgba, batch)])
            if margins.mean().abs() > EARLY_STOP_STDS * margins.std():
                break
        return compute_empirical_rate(margins)


def _round_fraction(fraction: Tensor) -> float | None:
    return None if fraction.isnan() else round(float(fraction), 3)
