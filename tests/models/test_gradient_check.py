"""A model that masks its gradient is either attacked as easily as the original, or rejected."""

import pytest
import torch
import torch.nn.functional as F

import physpatch
from physpatch import UserError
from physpatch.models.gradient_check import INCORRECT_GRADIENT, NO_GRADIENT, find_gradient_fault
from tests.support.classifiers import FunctionModule
from tests.support.classifiers import compute_color_logits as compute_logits
from tests.support.images import make_noisy_image


class GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(_context, images):
        return images.clone()

    @staticmethod
    def backward(_context, gradient):
        return -gradient


def compute_manual_softmax(logits):
    exponentials = logits.exp()
    return exponentials / exponentials.sum(1, keepdim=True)


def compute_manual_softsign(logits):
    return logits / (1 + logits.abs())


# Each variant has the same decision boundary as `compute_logits`.
SUPPORTED_VARIANTS = {
    "round": lambda x: compute_logits((255 * x).round() / 255),
    "in-place round": lambda x: compute_logits((255 * x).round_() / 255),
    "uint8 cast": lambda x: compute_logits((255 * x + 0.5).byte().permute(0, 1, 3, 2) / 255),
    "floor division": lambda x: compute_logits((510 * x + 1).long() // 2 / 255),
    "no_grad": torch.no_grad()(compute_logits),
    "inference_mode": torch.inference_mode()(compute_logits),
    "sigmoid": lambda x: (compute_logits(x) - 20).sigmoid(),
    "saturated softmax": lambda x: (100 * compute_logits(x)).softmax(1),
    "manual softmax": lambda x: compute_manual_softmax(compute_logits(x)),
    "softsign": lambda x: compute_manual_softsign(compute_logits(x)),
    "large logits": lambda x: 1e4 * compute_logits(x),
    "small logits": lambda x: 1e-4 * compute_logits(x),
    "square root": lambda x: compute_logits(x.sqrt().square()),
    "squeezed output": lambda x: compute_logits(x).squeeze(),
    "fixed batch size": lambda x: compute_logits(x.view(1, 3, 16, 16)),
    "batch mean": lambda x: compute_logits(x.mean(0, keepdim=True).expand_as(x)),
    "tuple output": lambda x: (compute_logits(x), x),
    "dict output": lambda x: {"features": x, "logits": compute_logits(x)},
}
# Each entry is a variant and the expected error message.
REJECTED_VARIANTS = {
    "detach": (lambda x: compute_logits(x.detach()), NO_GRADIENT),
    "numpy": (lambda x: compute_logits(torch.from_numpy(x.detach().numpy())), NO_GRADIENT),
    "lookup table": (
        lambda x: compute_logits(torch.linspace(0, 1, 256)[(255 * x).long()]),
        NO_GRADIENT,
    ),
    "reversed gradient": (lambda x: compute_logits(GradientReversal.apply(x)), INCORRECT_GRADIENT),
    "shattered gradient": (
        lambda x: compute_logits(x + 0.004 * (9000 * x).sin()),
        INCORRECT_GRADIENT,
    ),
    "detached main branch": (
        lambda x: compute_logits(x.detach()) + 0.01 * compute_logits(x.roll(1, 1)),
        INCORRECT_GRADIENT,
    ),
    "NaN gradient": (
        lambda x: compute_logits(x) + (0 * x).sum().sqrt(),
        "NaN or infinity in its gradient",
    ),
    "stochastic": (
        lambda x: compute_logits(x + 0.02 * torch.randn_like(x)),
        "is not deterministic",
    ),
    "expects 0-255": (lambda x: compute_logits(x / 255) + torch.tensor([0, 0, 9]), "0-255"),
}
KNOWN_FALSE_POSITIVE = pytest.mark.xfail(
    reason="A single 5 x 5 max pool on a 96% white image exceeds MAX_UNEXPLAINED_VARIANCE."
)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """Eight images of class 0, in which red exceeds green by 4, 8, ... 32 levels."""
    directory = tmp_path_factory.mktemp("images")
    (directory / "0").mkdir()
    for index in range(1, 9):
        image = make_noisy_image((120 + 4 * index, 120, 0), (16, 16), seed=index)
        image.save(directory / "0" / f"{index}.png")
    return directory


def build_pooling_network(seed):
    """Return a float network that has a max pool, whose inputs are tied in any flat region."""
    generator = torch.Generator().manual_seed(seed)
    filters = torch.randn(8, 3, 3, 3, generator=generator)
    head = torch.randn(392, 3, generator=generator)
    return lambda x: F.max_pool2d(F.conv2d(x, filters), 5, 4).flatten(1) @ head


def build_clipped_images():
    """Return white images with a small textured object."""
    images = torch.ones(4, 3, 32, 32)
    levels = torch.randint(256, (4, 3, 6, 6), generator=torch.Generator().manual_seed(0))
    images[..., 13:19, 13:19] = levels / 255
    return images


@pytest.mark.parametrize("variant", SUPPORTED_VARIANTS)
@pytest.mark.parametrize(
    "budget", [{"eps": "9/255"}, {"norm": "l2", "eps": 0.8}], ids=["linf", "l2"]
)
def test_pgd_succeeds_exactly_within_budget(dataset_directory, tmp_path, variant, budget):
    """Either budget can close a gap of 18 levels, which covers the first four images."""
    options = {"model": FunctionModule(SUPPORTED_VARIANTS[variant]), "input_size": 16}
    result = physpatch.attack("pgd", dataset_directory, out=tmp_path, **options, **budget)
    successes = [image.outputs["adversarial"].success for image in result.images]
    assert successes == [True, True, True, True, False, False, False, False]


@pytest.mark.parametrize("variant", REJECTED_VARIANTS)
def test_invalid_model_is_rejected_before_output_is_written(
    dataset_directory, toy_inputs, tmp_path, variant
):
    function, message = REJECTED_VARIANTS[variant]
    output_directory = tmp_path / "out"
    options = {"model": FunctionModule(function), "input_size": 16, "out": output_directory}
    with pytest.raises(UserError, match=message):
        physpatch.attack("pgd", dataset_directory, **options)
    with pytest.raises(UserError, match=message):
        physpatch.optimize(toy_inputs.photos, art=toy_inputs.art, method="advpatch", **options)
    assert not output_directory.exists()


@pytest.mark.usefixtures("short_schedule")
@pytest.mark.parametrize("variant", ["uint8 cast", "saturated softmax"])
def test_patch_optimization_succeeds_despite_gradient_masking(optimize_toy, tmp_path, variant):
    model = FunctionModule(SUPPORTED_VARIANTS[variant])
    run = optimize_toy(tmp_path, model=model, input_size=16, method="advpatch")
    assert run.success_rate >= 0.9


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=KNOWN_FALSE_POSITIVE) for seed in (2, 3)), 4]
)
def test_gradient_check_accepts_max_pooling_on_clipped_images(seed):
    assert find_gradient_fault(build_pooling_network(seed), build_clipped_images()) is None


@pytest.mark.parametrize(
    "transform",
    [lambda x: x, lambda x: (255 * x).floor() / 255, lambda x: (255 * x).round() / 255],
    ids=["float", "truncated", "rounded"],
)
def test_gradient_check_rejects_detached_branch_on_clipped_images(transform):
    differentiable_branch = build_pooling_network(0)
    detached_branch = build_pooling_network(1)

    def forward(images):
        return differentiable_branch(images) + detached_branch(transform(images.detach()))

    assert find_gradient_fault(forward, build_clipped_images()) == INCORRECT_GRADIENT


@pytest.mark.parametrize("is_discontinuous", [False, True])
@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (torch.clone, None),
        (torch.detach, NO_GRADIENT),
        (GradientReversal.apply, INCORRECT_GRADIENT),
    ],
)
def test_gradient_check_handles_single_output(transform, expected, is_discontinuous):
    def forward(images):
        return compute_logits(transform(images))[:, :1]

    images = torch.full((1, 3, 16, 16), 0.5)
    assert find_gradient_fault(forward, images, is_discontinuous=is_discontinuous) == expected
