import pytest
from torch import nn

from physpatch.config import HardeningSettings
from physpatch.hardening.training import TrainingPlan


def create_plan(image_count, process_count=1, **settings):
    network = nn.Linear(1000, 150, bias=False)  # The base learning rate is for this many weights.
    return TrainingPlan.from_settings(
        HardeningSettings(**settings), network, image_count, process_count
    )


@pytest.mark.parametrize(
    ("image_count", "is_small"),
    [(10, True), (384, True), (385, False), (480, False), (500, False), (1536, False)],
)
@pytest.mark.parametrize("options", [{}, {"batch_size": 2}, {"process_count": 4}])
def test_only_the_image_count_selects_the_small_dataset_settings(image_count, is_small, options):
    plan = create_plan(image_count, **options)
    assert plan.adversary_options.get("reset_to_images", False) is is_small


@pytest.mark.parametrize(
    ("image_count", "batch_size", "learning_rate", "total_steps"),
    [(50, 8, 0.00525, 480), (500, 10, 0.003, 500), (3200, 32, 0.003, 1000)],
)
def test_derived_defaults_are_recorded(image_count, batch_size, learning_rate, total_steps):
    plan = create_plan(image_count)
    assert plan.resolved_settings.batch_size == batch_size
    assert plan.resolved_settings.learning_rate == pytest.approx(learning_rate)
    assert plan.total_steps == total_steps
