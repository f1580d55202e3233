"""Parsing and validation of attack options."""

import pytest

from physpatch import UserError
from physpatch.attacks.diff_pgd import DiffPGDConfig
from physpatch.attacks.multi_norm import MPAConfig
from physpatch.attacks.pgd import PGDConfig

INPUT_SIZE = (224, 224)


@pytest.mark.parametrize(
    ("eps", "expected"), [("16/255", 16 / 255), (" 8 / 255", 8 / 255), ("0.03", 0.03), (4, 4)]
)
def test_epsilon_accepts_fractions_and_numbers(eps, expected):
    assert PGDConfig.from_options(INPUT_SIZE, norm="l2", eps=eps).budgets == {"l2": expected}


@pytest.mark.parametrize(
    ("eps", "cause"),
    [
        ("16", "Did you mean 16/255"),
        ("0", "no 8-bit"),
        ("-1/255", "no 8-bit"),
        ("nan", "no 8-bit"),
        ("1/0", "is not a"),
    ],
)
def test_invalid_epsilon_is_rejected(eps, cause):
    with pytest.raises(UserError, match=f"(?s)eps='{eps}'.*{cause}"):
        PGDConfig.from_options(INPUT_SIZE, eps=eps)


@pytest.mark.parametrize(
    ("config_class", "options", "message"),
    [
        (MPAConfig, {"eps_l1": 0}, "eps_l1=0 changes no 8-bit pixel"),
        (MPAConfig, {"eps": 0.1}, "The mpa attack has no option eps"),
        (PGDConfig, {"step_size": "large"}, "step_size='large'"),
        (PGDConfig, {"step_size": 0}, "step_size=0"),
        (PGDConfig, {"norm": "l0"}, "norm='l0'"),
        (PGDConfig, {"preset": "fast"}, "preset='fast'"),
        (DiffPGDConfig, {"ddim_steps": 3}, "k=3 must be less than ddim_steps=3"),
    ],
)
def test_error_names_invalid_keyword(config_class, options, message):
    with pytest.raises(UserError, match=message):
        config_class.from_options(INPUT_SIZE, **options).validate_requirements(is_targeted=False)


def test_summary_shows_linf_epsilon_as_fraction():
    config = PGDConfig.from_options(INPUT_SIZE, eps=8 / 255)
    assert config.summary == "linf epsilon 8/255, at most 10 steps"


def test_paper_preset_selects_published_hyperparameters():
    config = DiffPGDConfig.from_options(INPUT_SIZE, preset="paper")
    assert config.budgets == {"linf": 16 / 255}
    assert (config.get_step_size("linf"), config.steps) == (2 / 255, 10)
    assert (config.sdedit_times, config.gradient) == ((0.06, 0.04, 0.02, 0), "exact")

    regional_config = DiffPGDConfig.from_options(INPUT_SIZE, preset="paper", has_mask=True)
    assert regional_config.sdedit_times == (0.04, 0.02, 0)
