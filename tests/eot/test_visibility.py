import pytest
from PIL import Image

from physpatch.eot.visibility import compute_occluded_fractions
from physpatch.imaging.artwork import Artwork
from tests.support.eot import make_eot, sample_views


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((0.25, 0.25, 0.75, 0.75), 0.16),
        ((0.45, 0.3, 0.55, 0.7), 0.5),
        ((0.45, 0.45, 0.55, 0.55), 1),
    ],
)
def test_occluded_fraction_is_intersection_over_box_area(box, expected):
    """The patch is an upright square, 0.2 wide, at the centre of the photo."""
    eot = make_eot(box=box, scale=(0.2, 0.2))
    artwork = Artwork.from_image(Image.new("RGB", (32, 32)))
    fractions = compute_occluded_fractions(eot, artwork, sample_views(eot, 2))
    assert fractions.tolist() == pytest.approx([expected, expected], abs=0.01)
