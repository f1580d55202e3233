"""`physpatch.optimize_patch`, against a classifier that predicts the brightest channel."""

import pytest
import torch
from PIL import Image
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.imaging.conversion import to_image, to_tensor
from tests.support.images import make_noisy_image
from tests.support.toy import MeanColorClassifier

pytestmark = pytest.mark.usefixtures("short_schedule")

RED, GREEN, BLUE = range(3)
BACKGROUNDS = torch.cat(
    [to_tensor(make_noisy_image((130, 126, 122), (32, 32), seed=seed)) for seed in range(3)]
)
ARTWORK = to_tensor(make_noisy_image((128, 128, 128), (24, 20)))[0]
OPTIONS = {"label": RED, "target": GREEN, "prior": None, "scale": (0.4, 0.5)}


def optimize_toy_patch(**options):
    arguments = {"model": MeanColorClassifier(), "backgrounds": BACKGROUNDS, "artwork": ARTWORK}
    return physpatch.optimize_patch(**arguments | OPTIONS | options)


@pytest.fixture(scope="module")
def result(short_schedule):
    return optimize_toy_patch()


def test_patch_succeeds_beside_its_control_and_has_form_of_artwork(result):
    assert result.success_rate >= 0.9
    assert result.controls.artwork.success_rate < 0.3
    assert (result.patch.shape, result.patch.dtype) == (ARTWORK.shape, ARTWORK.dtype)
    assert result.patch.mean((1, 2)).argmax() == GREEN


def test_command_writes_same_patch(result, tmp_path):
    run = physpatch.optimize(
        [to_image(image) for image in BACKGROUNDS],
        art=to_image(ARTWORK),
        model=MeanColorClassifier(),
        input_size=32,
        out=tmp_path,
        **OPTIONS | {"scale": (0.5, 0.6)},
    )
    tensor_result = optimize_toy_patch(scale=(0.5, 0.6))
    assert torch.equal(to_tensor(Image.open(run.patch))[0, :3], tensor_result.patch)
    assert run.success_rate == tensor_result.success_rate


def test_saved_run_reopens_and_is_never_overwritten(result, tmp_path):
    run = result.save(tmp_path / "run")
    assert physpatch.load_run(run.folder).success_rate == result.success_rate
    assert torch.equal(to_tensor(Image.open(run.patch))[0, :3], result.patch)
    assert run.pdf.exists()
    rescored = physpatch.score(run, model=MeanColorClassifier())
    assert rescored.is_own_model
    assert rescored.success_rate == pytest.approx(result.success_rate, abs=0.1)
    with pytest.raises(UserError, match="not empty"):
        result.save(tmp_path / "run")


def test_repr_is_one_line_and_html_escapes_class_names(minimal_schedule):
    result = optimize_toy_patch(classes=["<b>red", "green", "blue"])
    assert "\n" not in repr(result)
    assert "simulated success" in repr(result)
    assert "<b>" not in result._repr_html_()
    assert result._repr_html_().count("<img") == 2


def test_module_inputs_and_global_generator_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = nn.Sequential(nn.BatchNorm2d(3), MeanColorClassifier())
    state = {name: value.clone() for name, value in module.state_dict().items()}
    artwork, global_state = ARTWORK.clone(), torch.get_rng_state()
    with torch.inference_mode():
        optimize_toy_patch(model=module, artwork=artwork, max_seconds=0.1)
    assert module.training
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
    assert torch.equal(artwork, ARTWORK)
    assert torch.equal(torch.get_rng_state(), global_state)
    assert not list(tmp_path.iterdir())


def test_transform_takes_part_in_optimization_and_scoring():
    """With green and blue exchanged, only a blue patch makes the model predict green."""
    result = optimize_toy_patch(transform=lambda images: images[:, [RED, BLUE, GREEN]])
    assert result.patch.mean((1, 2)).argmax() == BLUE
    assert result.success_rate >= 0.8
    assert any("custom transform" in note for note in result.notes)


def test_loss_takes_part_in_optimization(result):
    def penalize_top_half(patch):
        return 1e4 * (patch - ARTWORK)[:, :10].square().mean()

    constrained = optimize_toy_patch(loss=penalize_top_half)
    assert penalize_top_half(constrained.patch) < penalize_top_half(result.patch) / 10


def test_mask_and_alpha_are_preserved():
    artwork = torch.cat([ARTWORK, torch.ones(1, 20, 24)])
    artwork[3, :2] = 0
    mask = torch.ones(1, 20, 24)
    mask[..., :8] = 0
    patch = optimize_toy_patch(artwork=artwork, mask=mask, max_seconds=0.2).patch
    assert torch.equal(patch[3], artwork[3])
    assert torch.equal(patch[:, 2:, :8], artwork[:, 2:, :8])
    assert not torch.equal(patch[:, 2:, 8:], artwork[:, 2:, 8:])


def test_callback_receives_state_of_every_step():
    states = []
    result = optimize_toy_patch(callback=states.append, artwork=ARTWORK[:, :9, :9])
    assert [state.step for state in states] == list(range(1, result.steps + 1))
    assert {state.stage for state in states} == {"attack"}
    assert states[0].patch.shape == result.patch.shape == (3, 9, 9)
    assert not torch.equal(states[0].patch, states[-1].patch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backgrounds": 255 * BACKGROUNDS}, "backgrounds has values"),
        ({"backgrounds": [BACKGROUNDS[0], "a.png"]}, r"backgrounds\[1\] has type str"),
        ({"artwork": ARTWORK.byte()}, "artwork has dtype"),
        ({"artwork": ARTWORK[:2]}, r"artwork has shape \(2, 20, 24\)"),
        ({"mask": torch.ones(5, 5)}, r"mask has shape \(5, 5\)"),
        ({"boxes": torch.tensor([[0, 0, 20, 20]] * 3)}, "boxes contains"),
        ({"label": torch.tensor([0, 2])}, r"label has the values \[0, 2\]"),
        ({"loss": 0.5}, "loss=0.5 is not callable"),
        ({"loss": lambda patch: patch}, "loss returned shape"),
        ({"loss": lambda patch: patch.detach().mean()}, "loss has no gradient"),
        ({"loss": lambda patch: (patch - ARTWORK).square().sum().sqrt()}, "NaN or infinite"),
        ({"transform": lambda images: (255 * images).round() / 255}, "transform has no gradient"),
        ({"transform": lambda images: (images - 0.9) / 0.2}, "transform returned values"),
        ({"transform": lambda images: images[0]}, "transform returned shape"),
        ({"scael": (0.2, 0.3)}, "scael is not a known option"),
    ],
)
def test_invalid_argument_raises_error_that_names_it(options, message):
    with pytest.raises(UserError, match=message):
        optimize_toy_patch(**options)
