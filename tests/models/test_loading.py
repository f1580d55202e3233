"""Validation of the model options."""

import pytest

import physpatch
from physpatch import UserError
from physpatch.errors import use_command_line_names
from tests.support.toy import TOY_MODEL


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop_pct": 87.5}, "crop_pct=87.5 is out of range"),
        ({"crop_pct": 0}, "crop_pct=0 is out of range"),
        ({"interpolation": "nearest"}, "interpolation='nearest' is not supported"),
    ],
)
def test_invalid_preprocessing_option_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        physpatch.load_model(TOY_MODEL, **options)


def test_error_names_option_on_command_line():
    with use_command_line_names(), pytest.raises(UserError, match="--crop-pct 0 is out of range"):
        physpatch.load_model(TOY_MODEL, crop_pct=0)


def test_empty_model_list_is_rejected():
    with pytest.raises(UserError, match="model is empty"):
        physpatch.load_model([])


def test_timm_model_without_head_is_rejected():
    with pytest.raises(UserError, match="no trained classifier"):
        physpatch.load_model("vit_small_patch14_dinov2.lvd142m")
