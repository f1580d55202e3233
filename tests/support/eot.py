"""Builders for an EOT pipeline whose views are deterministic unless a test varies a range."""

import torch
from PIL import Image

from physpatch.config import PAPER_RANGES, TransformRanges
from physpatch.eot.backgrounds import Background
from physpatch.eot.pipeline import EOTPipeline

# These place the patch upright at the centre, 0.4 of the short side wide, with no colour change.
IDENTITY_RANGES = PAPER_RANGES | {"brightness": (1, 1), "scale": (0.4, 0.4), "region": (0.5,) * 4}


def make_eot(photo=None, *, box=None, surface=None, **ranges):
    """Return a pipeline of one photo, by default black and 200 x 200, with `ranges` overridden."""
    background = Background("", photo or Image.new("RGB", (200, 200)), box=box)
    return EOTPipeline([background], TransformRanges(**IDENTITY_RANGES | ranges), surface=surface)


def sample_views(eot, count=1):
    return eot.sampler.sample(count, torch.Generator().manual_seed(0))
