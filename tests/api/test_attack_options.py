"""Validation of attack options, and the worst-case attack's success curve."""

import pytest

import physpatch
from physpatch import UserError
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_OPTIONS


@pytest.mark.parametrize("option", ["k", "epss"])
def test_option_unknown_to_attack_is_rejected(toy_inputs, tmp_path, option):
    with pytest.raises(UserError, match=f"no option {option}"):
        physpatch.attack("pgd", toy_inputs.photos, out=tmp_path, **TOY_OPTIONS, **{option: 3})


def test_worst_case_attack_succeeds_at_first_successful_norm(tmp_path):
    # Red exceeds green by 6 levels, and each step changes both by 2, so step 2 succeeds.
    make_noisy_image((126, 120, 0), (32, 32)).save(tmp_path / "a.png")
    options = TOY_OPTIONS | {"attacks": ["worst"], "defences": ["none"], "eps_l1": 1}
    curve = physpatch.compare(tmp_path, out=tmp_path / "out", **options).curves["worst"].steps
    assert [rate.success_rate for _, rate in curve[:3]] == [0, 1, 1]
