from dataclasses import FrozenInstanceError, replace

import pytest

from physpatch.patch.config import OptimizerConfig

CONFIG = OptimizerConfig()


@pytest.mark.parametrize(
    ("config", "field_name", "value"),
    [
        (CONFIG, "target_success_rate", 1.5),
        (CONFIG, "mode", "fastest"),
        (CONFIG.schedule, "learning_rate", -0.1),
        (CONFIG.replay, "unknown_field", 1),
    ],
)
def test_invalid_hyperparameter_error_names_field_and_value(config, field_name, value):
    with pytest.raises(ValueError, match=rf"(?s){field_name}.*{value}"):
        replace(config, **{field_name: value})


def test_config_is_frozen():
    with pytest.raises(FrozenInstanceError):
        CONFIG.schedule.max_steps = 1
