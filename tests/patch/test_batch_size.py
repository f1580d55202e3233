import pytest
import torch

from physpatch.patch.batch_size import adapt_config_to_batch_size, select_batch_size
from physpatch.patch.config import OptimizerConfig

CONFIG = OptimizerConfig()


@pytest.mark.parametrize(
    ("device", "side_px", "expected"),
    [
        ("cpu", 224, 2),
        ("cpu", 48, 8),
        ("cuda", 32, 32),
        ("cuda", 224, 32),
        ("cuda", 448, 8),
        ("cuda", 800, 4),
    ],
)
def test_batch_size_follows_device_and_input_size(device, side_px, expected):
    assert select_batch_size(CONFIG, torch.device(device), (side_px, side_px)) == expected


def test_default_batch_size_leaves_config_unchanged():
    assert adapt_config_to_batch_size(CONFIG, CONFIG.gradient.batch_size) == CONFIG


def test_four_times_as_many_views_halve_steps_and_double_windows():
    config = adapt_config_to_batch_size(CONFIG, 4 * CONFIG.gradient.batch_size)
    assert config.schedule.max_steps == CONFIG.schedule.max_steps / 2
    assert config.controller.margin_window == 2 * CONFIG.controller.margin_window
