"""Estimating the object's box, and placing the patch inside it."""

import pytest
import torch
from torch import nn

import physpatch
from physpatch.eot.pipeline import EOTPipeline
from physpatch.runs.load import load_backgrounds
from physpatch.runs.object_boxes import WHOLE_PHOTO, estimate_object_box
from tests.support.images import make_noisy_image
from tests.support.toy import TOY_OPTIONS

OBJECT_BOX = 0.6, 0.2, 0.9, 0.6
# The first box is larger but of another class. The second is `OBJECT_BOX`.
YOLO_ROWS = "5 0.3 0.5 0.6 1\n0 0.75 0.4 0.3 0.4\n"


class RednessClassifier(nn.Module):
    """The logit of class 0 increases with the number of red pixels."""

    def forward(self, images):
        redness = (images[:, 0] - images[:, 1]).clamp_min(0).square().mean((1, 2))
        return torch.stack([300 * redness, 4 * images[:, 1].mean((1, 2))], 1)


def make_photo():
    """Return a grey photo with a red rectangle at `OBJECT_BOX`."""
    photo = make_noisy_image((120, 120, 120), (100, 100))
    photo.paste(make_noisy_image((220, 60, 60), (30, 40)), (60, 20))
    return photo


def test_estimated_box_matches_salient_region():
    model = physpatch.load_model(RednessClassifier(), input_size=64)
    assert estimate_object_box(make_photo(), model, 0) == pytest.approx(OBJECT_BOX, abs=0.06)


def test_uniform_attribution_gives_whole_photo():
    model = physpatch.load_model(**TOY_OPTIONS)
    assert estimate_object_box(make_noisy_image((130, 120, 120)), model, 0) == WHOLE_PHOTO


@pytest.mark.usefixtures("minimal_schedule")
@pytest.mark.parametrize("box_source", ["given", "estimated"])
@pytest.mark.parametrize(("scale", "is_occlusion"), [(0.15, False), (0.4, True)])
def test_patch_is_placed_in_box_and_occlusion_is_reported(
    toy_inputs, tmp_path, box_source, scale, is_occlusion
):
    make_photo().save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text(YOLO_ROWS)
    run = physpatch.optimize(
        tmp_path / "a.png",
        boxes=tmp_path if box_source == "given" else None,
        model=RednessClassifier(),
        input_size=64,
        art=toy_inputs.art,
        scale=(scale, scale),
        prior="none",
        out=tmp_path / "run",
    )
    sampler = EOTPipeline(load_backgrounds(run), run.settings.transforms).sampler
    centers = sampler.sample(50, torch.Generator()).center
    top_left, bottom_right = torch.tensor(OBJECT_BOX).split(2)
    assert ((top_left < centers) & (centers < bottom_right)).all()
    assert run.backgrounds[0].box_source == box_source
    assert run.per_photo[0].remark == ("occlusion" if is_occlusion else "")
    assert run.is_occlusion == is_occlusion
    assert ("which is occlusion" in run.report.read_text()) == is_occlusion
