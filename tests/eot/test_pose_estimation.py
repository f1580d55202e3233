from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from physpatch.config import TransformRanges
from physpatch.eot.backgrounds import Background
from physpatch.eot.geometry import compute_patch_corners, estimate_pose
from physpatch.eot.pipeline import EOTPipeline

PHOTO_SIZE = 800, 600


@given(seed=st.integers(0, 1000), aspect=st.floats(0.3, 2))
def test_estimate_pose_inverts_corner_projection(seed, aspect):
    ranges = TransformRanges(rotation_deg=(-180, 180), tilt_deg=(0, 70))
    eot = EOTPipeline([Background("", Image.new("RGB", PHOTO_SIZE))], ranges)
    params = eot.sampler.sample(1, torch.Generator().manual_seed(seed))
    expected_corners = compute_patch_corners(params, aspect, eot.backgrounds.sizes)

    pose = dict(estimate_pose(expected_corners[0].numpy() * PHOTO_SIZE, aspect, PHOTO_SIZE))
    pose["center"] = pose.pop("centre")
    params = replace(params, **{name: torch.tensor([value]) for name, value in pose.items()})

    corners = compute_patch_corners(params, aspect, eot.backgrounds.sizes)
    assert torch.allclose(corners, expected_corners, atol=1e-3)
