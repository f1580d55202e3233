import pytest
import torch
from PIL import Image, ImageDraw

from physpatch import UserError
from physpatch.imaging.conversion import to_tensor
from physpatch.io.artwork import read_artwork


def test_read_artwork_discards_colors_under_zero_alpha(tmp_path):
    image = Image.new("RGBA", (40, 40), (255, 0, 0, 0))
    ImageDraw.Draw(image).ellipse((5, 5, 34, 34), (0, 0, 255, 255))
    image.save(tmp_path / "disc.png")
    artwork = read_artwork(tmp_path / "disc.png")
    assert artwork.colors[:, 0].max() == 0
    assert torch.equal(artwork.alpha, to_tensor(image.getchannel("A")))


@pytest.mark.parametrize(
    ("mask", "message"),
    [(Image.new("L", (9, 9), 255), "same size"), (Image.new("1", (40, 30)), "no white pixels")],
    ids=["wrong size", "all black"],
)
def test_read_artwork_rejects_invalid_mask(toy_inputs, tmp_path, mask, message):
    mask.save(tmp_path / "mask.png")
    with pytest.raises(UserError, match=message):
        read_artwork(toy_inputs.art, tmp_path / "mask.png")


def test_read_artwork_rejects_mask_that_selects_only_transparent_pixels(tmp_path):
    image = Image.new("RGBA", (40, 40))
    image.paste("blue", (0, 0, 20, 40))
    image.save(tmp_path / "art.png")
    mask = Image.new("L", (40, 40))
    mask.paste(255, (20, 0, 40, 40))
    mask.save(tmp_path / "mask.png")
    with pytest.raises(UserError, match="no visible pixel"):
        read_artwork(tmp_path / "art.png", tmp_path / "mask.png")
