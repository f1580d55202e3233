"""A mask whose editable pixels all lie outside the model's centre crop."""

import pytest
from PIL import Image

import physpatch
from physpatch import UserError
from tests.support.images import make_noisy_image
from tests.support.photos import RED
from tests.support.toy import TOY_OPTIONS

IMAGE_SIZE = 96, 32


@pytest.fixture
def left_edge_mask():
    mask = Image.new("L", IMAGE_SIZE)
    mask.paste(255, (0, 0, 20, 32))
    return mask


def test_attack_rejects_mask_outside_crop(left_edge_mask, tmp_path):
    image = make_noisy_image(RED, IMAGE_SIZE)
    with pytest.raises(UserError, match="crop removes every editable pixel"):
        physpatch.attack("pgd", image, mask=left_edge_mask, out=tmp_path, **TOY_OPTIONS)


def test_optimize_rejects_mask_outside_crop(optimize_toy, left_edge_mask, tmp_path):
    artwork = make_noisy_image(RED, IMAGE_SIZE)
    pose = {"region": (0.15, 0.5, 0.15, 0.5), "rotation_deg": (0, 0)}
    with pytest.raises(UserError, match="crops away"):
        optimize_toy(tmp_path, art=artwork, mask=left_edge_mask, **pose)
