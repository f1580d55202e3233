"""A saved pipeline's scheduler settings are either used or rejected."""

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler

from physpatch import UserError
from physpatch.diffusion.prior import load_prior
from tests.support.networks import make_tiny_unet


def save_and_load_prior(scheduler, directory):
    DDPMPipeline(make_tiny_unet(), scheduler).save_pretrained(directory)
    return load_prior(str(directory), torch.device("cpu"))


def test_prior_uses_saved_beta_schedule(tmp_path):
    scheduler = DDPMScheduler(beta_schedule="sigmoid")
    prior = save_and_load_prior(scheduler, tmp_path)
    assert torch.equal(prior.alphas_cumprod, scheduler.alphas_cumprod)


def test_unsupported_prediction_type_is_rejected(tmp_path):
    with pytest.raises(UserError, match="'flow'"):
        save_and_load_prior(DDPMScheduler(prediction_type="flow"), tmp_path)
