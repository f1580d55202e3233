"""`PGD`, `DiffPGD` and `MPA` on tensors, against closed-form results for linear models."""

import copy
import re
import runpy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.attacks.norms import NORM_ORDERS
from physpatch.imaging.conversion import to_batch
from physpatch.io.images import read_image
from tests.support.attack_data import write_margin_dataset
from tests.support.paths import REPOSITORY_ROOT
from tests.support.toy import TOY_MODEL, TOY_OPTIONS, MeanColorClassifier

EPSILON = 8 / 255
SHAPE = (4, 3, 6, 10)
IMAGES = 0.25 + torch.rand(SHAPE, generator=torch.Generator().manual_seed(0)) / 2
LABELS = torch.tensor([0, 1, 1, 0])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def make_linear_model(class_count=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(IMAGES[0].numel(), class_count))


def make_cnn():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.5)),
        *(nn.Flatten(), nn.Linear(128, 3)),
    )
    for values in *model[1].parameters(), model[1].running_mean, model[1].running_var:
        nn.init.uniform_(values, 0.1, 0.5)
    return model


def get_margin_gradient(model):
    """Return the gradient of the wrong logit minus the true logit, for a two-class linear model."""
    weight = model[1].weight.detach()
    return (weight[1 - LABELS] - weight[LABELS]).view(SHAPE)


def get_linf_optimum(model):
    return IMAGES + EPSILON * get_margin_gradient(model).sign()


@pytest.mark.parametrize("random_start", [False, True])
def test_linf_attack_reaches_closed_form_optimum(random_start):
    model = make_linear_model()
    attack = physpatch.PGD(model, eps=EPSILON, steps=16, random_start=random_start)
    torch.testing.assert_close(attack(IMAGES, LABELS), get_linf_optimum(model))


def test_l2_attack_reaches_closed_form_optimum():
    model = make_linear_model()
    expected = IMAGES + 0.1 * F.normalize(get_margin_gradient(model), dim=(1, 2, 3))
    torch.testing.assert_close(physpatch.PGD(model, 0.1, norm="l2")(IMAGES, LABELS), expected)


def test_steps_equal_textbook_cross_entropy_pgd():
    model = make_cnn()
    actual = physpatch.PGD(model, EPSILON, steps=5, step_size=2 / 255)(IMAGES, LABELS)
    model.eval()
    expected = IMAGES
    for _ in range(5):
        inputs = expected.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(inputs), LABELS), inputs)
        expected = IMAGES + (expected + 2 / 255 * gradient.sign() - IMAGES).clamp(-EPSILON, EPSILON)
    torch.testing.assert_close(actual, expected)
    assert actual.is_contiguous()


def test_attack_leaves_module_inputs_and_rng_unchanged():
    model = make_cnn()
    model[3].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    state = copy.deepcopy(model.state_dict())
    images = IMAGES.clone().requires_grad_()
    rng_state = torch.get_rng_state()
    options = {"random_start": True, "transform": lambda x: x.add_(torch.randn_like(x) / 100)}
    adversarial = physpatch.PGD(model, **options)(images, LABELS)

    assert torch.get_rng_state().equal(rng_state)
    assert images.equal(IMAGES)
    assert images.grad is None
    assert not adversarial.requires_grad
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, True, True, False, True, True]
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True, True, True]
    assert [p.grad is None for p in model.parameters()] == [False, True, True, True, True, True]
    assert model[0].weight.grad.eq(1).all()


def test_attack_uses_current_weights_with_one_pass_per_step():
    model = make_cnn()
    attack = physpatch.PGD(model, EPSILON, steps=3)
    before = attack(IMAGES, LABELS)
    F.cross_entropy(model(IMAGES), LABELS).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    expected = physpatch.PGD(copy.deepcopy(model), EPSILON, steps=3)(IMAGES, LABELS)
    passes = []
    model.register_forward_hook(lambda module, *_: passes.append(module))
    assert attack(IMAGES, LABELS).equal(expected)
    assert not expected.equal(before)
    assert passes == [model] * 3


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_result_is_independent_of_autograd_and_autocast_state(context):
    model = make_cnn()
    expected = physpatch.PGD(model)(IMAGES, LABELS, mask=IMAGES[:, :1])
    with context():
        images = IMAGES.clone()
        assert physpatch.PGD(model)(images, LABELS.clone(), mask=images[:, :1]).equal(expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("converts_model", [False, True])
def test_output_has_input_dtype_and_stays_within_epsilon(dtype, converts_model):
    images = IMAGES.to(dtype)
    model = make_cnn().to(dtype if converts_model else torch.float32)
    adversarial = physpatch.PGD(model, EPSILON)(images, LABELS)
    assert adversarial.dtype == dtype
    assert 0.8 * EPSILON < (adversarial.double() - images.double()).abs().max() < EPSILON + 1e-7


@pytest.mark.parametrize(("quantize", "expected"), [(False, 0.03), (True, 7 / 255)])
def test_quantize_rounds_perturbation_of_off_grid_images(quantize, expected):
    images = IMAGES.clone()
    images[0, 0, :2] = torch.tensor([[-3e-8], [0.999]])
    adversarial = physpatch.PGD(make_linear_model(), 0.03, quantize=quantize)(images, LABELS)
    assert (adversarial - images).abs().max() == pytest.approx(expected, abs=1e-6)
    assert adversarial.min() == 0
    assert adversarial.max() <= 1


@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.1), ("l2", 0.5), ("l1", 2)])
def test_random_start_is_in_ball_and_is_redrawn(norm, epsilon):
    options = {"norm": norm, "steps": 1, "step_size": 1e-6, "random_start": True}
    attack = physpatch.PGD(make_linear_model(), epsilon, **options)
    first, second = attack(IMAGES, LABELS), attack(IMAGES, LABELS)
    norms = (first - IMAGES).flatten(1).norm(NORM_ORDERS[norm], 1)
    assert 0.9 * epsilon < norms.min() <= norms.max() < 1.0001 * epsilon
    assert not first.equal(second)
    assert physpatch.PGD(make_linear_model(), epsilon, **options)(IMAGES, LABELS).equal(first)


def test_early_stop_takes_minimum_number_of_steps():
    # Each step of one level reduces red's lead over green by two levels.
    colors = torch.tensor([[130.0, 127, 0], [140, 127, 0], [120, 127, 0]]) / 255
    images = colors[..., None, None].expand(-1, -1, 8, 8)
    attack = physpatch.PGD(MeanColorClassifier(), EPSILON, early_stop=True)
    distances = (attack(images, [0, 0, 0]) - images).abs().amax((1, 2, 3))
    assert (255 * distances).round().tolist() == [2, 7, 0]


def test_target_and_mask_keywords():
    model = MeanColorClassifier()
    images = torch.full(SHAPE, 0.5)
    mask = torch.zeros(1, 1, 6, 10, dtype=torch.bool)
    mask[..., :3] = True
    attack = physpatch.PGD(model, target="blue", mask=mask, classes=["red", "green", "blue"])
    for target, expected in (
        (None, [2] * 4),
        (1, [1] * 4),
        (torch.tensor([2, 0, 2, 1]), [2, 0, 2, 1]),
    ):
        adversarial = attack(images, LABELS, target=target)
        assert model(adversarial).argmax(1).tolist() == expected
        assert (adversarial != images).eq(mask).all()
    assert (attack(images, LABELS, mask=~mask) != images).eq(~mask).all()


def test_transform_and_loss_take_part_in_optimisation():
    model = make_linear_model()
    delta = get_linf_optimum(model) - IMAGES
    flipped = physpatch.PGD(model, EPSILON, transform=lambda images: images.flip(3))
    torch.testing.assert_close(flipped(IMAGES, LABELS), IMAGES + delta.flip(3))
    attack = physpatch.PGD(model, EPSILON, loss=lambda *inputs: -F.cross_entropy(*inputs))
    torch.testing.assert_close(attack(IMAGES, LABELS), IMAGES - delta)
    targeted = physpatch.PGD(model, EPSILON, loss=nn.CrossEntropyLoss(reduction="none"))
    torch.testing.assert_close(targeted(IMAGES, LABELS, target=1 - LABELS), IMAGES + delta)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param(nn.Identity(), lambda logits: (1e4 * logits).softmax(1), id="softmax"),
        pytest.param(lambda images: (255 * images).round() / 255, nn.Identity(), id="rounding"),
        pytest.param(lambda images: images.sub_(0.5), nn.Identity(), id="in-place"),
        pytest.param(lambda images: images.view(len(images), -1), nn.Identity(), id="view"),
    ],
)
def test_attack_reaches_optimum_through_unusual_layers(before, after):
    linear = make_linear_model()
    model = nn.Sequential(Function(before), linear, Function(after))
    actual = physpatch.PGD(model, EPSILON)(IMAGES, LABELS)
    torch.testing.assert_close(actual, get_linf_optimum(linear))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: images.detach(), "has no gradient"),
        (lambda images: 2 * images.detach() - images, "finite-difference"),
        (lambda images: images + (0 * images).sqrt(), "NaN or infinity"),
        (lambda images: images * torch.nan, "NaN or infinity"),
        (lambda images: images + torch.randn_like(images), "not deterministic"),
        (lambda images: images[..., 1:], "failed on input"),
    ],
)
def test_masked_gradient_is_an_error_at_every_call(function, message):
    model = nn.Sequential(Function(function), make_linear_model())
    attack = physpatch.PGD(model)
    for _ in range(2):
        with pytest.raises(UserError, match=message):
            attack(IMAGES, LABELS)
    assert model.training


def test_zero_initialised_head_defers_check_and_later_nan_is_an_error(caplog):
    model = make_linear_model()
    weight = model[1].weight.detach()
    trained_weight = weight.clone()
    weight.zero_()
    attack = physpatch.PGD(model, EPSILON)
    assert attack(IMAGES, LABELS).equal(IMAGES)
    assert "same logits for every input" in caplog.text
    weight.copy_(trained_weight)
    torch.testing.assert_close(attack(IMAGES, LABELS), get_linf_optimum(model))
    weight.fill_(torch.nan)
    with pytest.raises(UserError, match="NaN"):
        attack(IMAGES, LABELS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": 255 * IMAGES}, "images has values"),
        ({"images": IMAGES[0]}, "images has shape"),
        ({"images": IMAGES.byte()}, "images has dtype"),
        ({"labels": LABELS[:3]}, r"labels has shape \(3,\)"),
        ({"labels": LABELS.float()}, "labels has dtype"),
        ({"labels": LABELS + 1}, "labels contains 2"),
        ({"labels": LABELS - 1}, "labels contains -1"),
        ({"labels": None}, "labels is not"),
        ({"target": 2}, "target contains 2"),
        ({"target": "zebra"}, "target='zebra'"),
        ({"target": LABELS[:2]}, "target has shape"),
        ({"mask": torch.ones(6, 10)}, "mask has shape"),
        ({"mask": torch.zeros(1, 1, 6, 10)}, "mask has no editable"),
        ({"mask": torch.full((1, 1, 6, 10), 255)}, "mask has values"),
        ({"mask": "mask.png"}, "mask has type"),
    ],
)
def test_invalid_call_argument_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        physpatch.PGD(make_linear_model())(**{"images": IMAGES, "labels": LABELS} | arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "Did you mean 8/255"),
        ({"eps": 0}, "eps=0"),
        ({"eps": 0.001, "quantize": True}, "no 8-bit pixel"),
        ({"steps": 0}, "steps=0"),
        ({"alpha": 0.1}, "no option alpha"),
        ({"normalize": "imagenet"}, "normalize does not apply"),
        ({"classes": ["a", "b", "c"]}, "2 outputs but 3 class names"),
        ({"model": len}, "model has type"),
        ({"transform": 1}, "transform=1"),
        ({"transform": torch.round}, "transform has no gradient"),
        ({"transform": torch.detach}, "transform has no gradient"),
        ({"transform": torch.sum}, "transform returned"),
        ({"loss": lambda logits, _: logits}, "loss returned"),
        ({"loss": lambda logits, _: logits.detach().sum()}, "loss has no gradient"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(UserError, match=message):
        physpatch.PGD(**{"model": make_linear_model()} | options)(IMAGES, LABELS)


@pytest.mark.parametrize("method", ["pgd", "diff-pgd", "mpa"])
def test_tensor_attack_equals_command(method, tiny_prior, tmp_path):
    dataset = write_margin_dataset(tmp_path / "dataset")
    result = physpatch.attack(
        method, dataset, out=tmp_path / "out", prior=tiny_prior, **TOY_OPTIONS
    )
    records = [record for record in result.images if record.status == "attacked"]
    labels = [record.label.index for record in records]

    def read_output(name):
        return to_batch(read_image(result.folder / name / record.file) for record in records)

    images = read_output("clean")
    if method == "diff-pgd":
        attack = physpatch.DiffPGD(MeanColorClassifier(), prior=tiny_prior, quantize=True)
        adversarial, purified = attack.attack_and_purify(images, labels)
        assert attack(images, labels).equal(adversarial)
        torch.testing.assert_close(purified, read_output("purified"), rtol=0, atol=0.51 / 255)
    elif method == "pgd":
        attack = physpatch.PGD(TOY_MODEL, input_size=32, early_stop=True, quantize=True)
        adversarial = attack(images, labels)
    else:
        adversarial = physpatch.MPA(physpatch.load_model(**TOY_OPTIONS), quantize=True)(
            images, labels
        )
    torch.testing.assert_close(adversarial, read_output("adversarial"))


@pytest.mark.parametrize("max_batch_size", [1, 0])
def test_out_of_memory_halves_batch(max_batch_size):
    model = make_linear_model()
    attack = physpatch.MPA(model)
    expected = attack(IMAGES, LABELS)

    def limit_memory(module, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(limit_memory)
    with nullcontext() if max_batch_size else pytest.raises(torch.OutOfMemoryError):
        torch.testing.assert_close(attack(IMAGES, LABELS), expected)


def test_repr_is_one_line():
    attack = physpatch.PGD(make_cnn(), EPSILON, steps=7, target=LABELS)
    assert repr(attack) == (
        "PGD(Sequential, eps=0.03137, steps=7, early_stop=False, target=<tensor (4,)>)"
    )


def test_documented_script_shows_benefit_of_adversarial_training(capsys):
    runpy.run_path(str(REPOSITORY_ROOT / "docs/robust_accuracy.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.findall(r"clean (\d+)%", output) == ["100", "100"]
    standard, adversarial = map(int, re.findall(r"PGD (\d+)%", output))
    assert standard < 20
    assert adversarial > 80
