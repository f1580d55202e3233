"""`physpatch.compare`, on a toy model for which the success rates are known."""

import pyautoattack
import pytest
import torch
from torch import nn

import physpatch
from tests.support.attack_data import read_csv_rows, write_margin_dataset
from tests.support.toy import TOY_OPTIONS


class ShortAutoAttack(pyautoattack.AutoAttack):
    """AutoAttack with fewer Square Attack queries, all of which a robust image would consume."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.square.n_queries = 100


def make_constant_classifier():
    """Return a classifier that predicts red for every input."""
    linear = nn.Linear(3, 3)
    linear.weight.data = torch.zeros(3, 3)
    linear.bias.data = torch.tensor([1.0, 0, 0])
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)


@pytest.fixture(scope="module")
def comparison(tiny_prior, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pyautoattack, "AutoAttack", ShortAutoAttack)
        return physpatch.compare(
            write_margin_dataset(tmp_path_factory.mktemp("dataset")),
            out=tmp_path_factory.mktemp("comparison"),
            attacks=["pgd", "diff-pgd", "autoattack"],
            transfer=[make_constant_classifier()],
            prior=tiny_prior,
            metrics=["wasserstein"],
            **TOY_OPTIONS,
        )


def test_comparison_has_one_row_for_each_attack_output(comparison):
    names = [row.name for row in comparison.rows]
    assert names == ["pgd", "diff-pgd x^n", "diff-pgd x^n_0", "autoattack"]


@pytest.mark.parametrize("attack_name", ["pgd", "autoattack"])
def test_white_box_and_transfer_rates_match_expected_values(comparison, attack_name):
    row = next(row for row in comparison.rows if row.name == attack_name)
    white_box, transfer, white_box_with_jpeg, *_ = row.cells
    assert (white_box.n, white_box.success_rate) == (4, 0.75)
    assert (transfer.n, transfer.success_rate) == (3, 0)
    assert white_box_with_jpeg.defence == "jpeg"
    assert row.distortion["linf"] <= 16 / 255 + 1e-9


def test_success_curve_increases_with_epsilon(comparison):
    # The epsilons are 1, 4, 8 and 16 levels, and the margins are 6, 8, 20 and 60 levels.
    rates = [rate.success_rate for _, rate in comparison.curves["pgd"].budget]
    assert (rates[0], rates[2], rates[3]) == (0, 0.5, 0.75)


def test_csv_and_report_cover_every_model_and_defence(comparison):
    row_count = len(comparison.rows) + 1  # The extra row is the clean accuracy.
    model_count = 2
    defence_count = 3
    assert len(read_csv_rows(comparison.folder)) == row_count * model_count * defence_count
    assert "after SDEdit purification" in (comparison.folder / "report.html").read_text()
