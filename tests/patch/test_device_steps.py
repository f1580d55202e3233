"""An optimisation step on a second device, under `torch.compile`, and out of memory."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import physpatch
from physpatch.config import TransformRanges
from physpatch.eot.backgrounds import Background
from physpatch.eot.pipeline import EOTPipeline
from physpatch.imaging.artwork import Artwork
from physpatch.models.ensemble import Ensemble
from physpatch.objectives.classification import Misclassification
from physpatch.patch.config import GradientConfig, OptimizerConfig, PaperConfig
from physpatch.patch.methods import PatchMethod
from physpatch.patch.replay_buffer import ReplayBuffer
from physpatch.patch.scheduling import run_job, run_jobs_together
from tests.support.images import make_noisy_image
from tests.support.simulated_device import DEVICE
from tests.support.toy import MeanColorClassifier

STEP_COUNT = 20


def create_optimizer(device, batch_size=2, *, is_paper_preset=False, target=1, **config_fields):
    network = nn.Sequential(nn.ReLU(), MeanColorClassifier())
    model = physpatch.load_model(network, input_size=32, device=str(device))
    backgrounds = [
        Background("", make_noisy_image((130, 126, 122), size)) for size in ((64, 48), (40, 60))
    ]
    eot = EOTPipeline(backgrounds, TransformRanges(scale=(0.4, 0.5)), device=model.device)
    config = OptimizerConfig(
        gradient=GradientConfig(batch_size=batch_size),
        paper=PaperConfig(width_px=16),
        **config_fields,
    )
    method = PatchMethod(config, is_paper_preset)
    artwork = Artwork.from_image(make_noisy_image((128, 128, 128), (40, 30)))
    problem = method.create_problem(artwork, eot, model, Misclassification(label=0, target=target))
    return method.create_optimizer(problem, config, None, torch.Generator().manual_seed(0))


def count_steps(optimizer, device_counts, step_count=STEP_COUNT):
    optimizer.step()
    device_counts.clear()
    for _ in range(step_count):
        optimizer.step()
    return dict(device_counts)


@pytest.mark.parametrize("options", [{}, {"min_ssim": 0.5}, {"is_paper_preset": True}], ids=str)
def test_step_averages_at_most_one_upload_and_one_download(device_counts, options):
    counts = count_steps(create_optimizer(DEVICE, **options), device_counts)
    assert counts["upload"] <= STEP_COUNT
    assert counts["download"] <= STEP_COUNT


def test_operator_count_does_not_grow_with_views(device_counts):
    def count_operators(batch_size):
        return count_steps(create_optimizer(DEVICE, batch_size), device_counts, step_count=5)

    assert count_operators(2) == count_operators(16)


def test_checkpoint_from_device_resumes_on_cpu_with_same_result(device_counts):
    on_device, on_cpu = create_optimizer(DEVICE), create_optimizer("cpu")
    for _ in range(6):
        on_device.step()
    on_cpu.load_state_dict(on_device.state_dict())
    for _ in range(6):
        on_device.step()
        on_cpu.step()
    assert on_device.patch.device == DEVICE
    assert torch.allclose(on_device.patch.cpu(), on_cpu.patch, atol=1e-3)


def test_out_of_memory_halves_batch_until_step_fits(monkeypatch):
    optimizer = create_optimizer("cpu", batch_size=16)
    original_forward = optimizer.problem.forward
    batch_sizes = []

    def forward_with_memory_limit(patch, batch, *arguments, **options):
        batch_sizes.append(len(batch.params))
        if len(batch.params) > 5:
            raise torch.OutOfMemoryError
        return original_forward(patch, batch, *arguments, **options)

    monkeypatch.setattr(optimizer.problem, "forward", forward_with_memory_limit)
    optimizer.step()
    optimizer.step()
    assert batch_sizes == [16, 8, 4, 4]
    assert optimizer.step_count == 2


def take_steps(optimizer, step_count):
    for _ in range(step_count):
        yield optimizer
        optimizer.step()
    return optimizer.patch


@pytest.mark.parametrize(("max_view_count", "expected_sizes"), [(6, [6] * 8), (4, [6] + [2] * 24)])
def test_jobs_share_model_passes_and_match_separate_runs(
    monkeypatch, max_view_count, expected_sizes
):
    """If the group runs out of memory, it is halved: three optimisers then run separately."""
    targets = 1, 2, None
    expected = [
        run_job(take_steps(create_optimizer("cpu", target=target), 8)) for target in targets
    ]
    optimizers = [create_optimizer("cpu", target=target) for target in targets]
    original_forward = Ensemble.forward
    view_counts = []

    def forward_with_memory_limit(model, inputs, *arguments):
        (images,) = inputs.values()
        view_counts.append(len(images))
        if len(images) > max_view_count:
            raise torch.OutOfMemoryError
        return original_forward(model, inputs, *arguments)

    monkeypatch.setattr(Ensemble, "forward", forward_with_memory_limit)
    patches = run_jobs_together([take_steps(optimizer, 8) for optimizer in optimizers])
    assert torch.allclose(torch.cat(patches), torch.cat(expected), atol=1e-4)
    assert not torch.allclose(patches[0], patches[1], atol=0.01)
    assert view_counts == expected_sizes


def test_rendering_and_loss_compile_to_one_graph_for_all_steps():
    optimizer = create_optimizer("cpu")
    problem = optimizer.problem
    (preprocessing,) = problem.model.preprocessings
    alpha = torch.ones_like(problem.reference[:, :1])

    def compute_loss(patch, views):
        rgba = torch.cat([patch, alpha], 1)
        images = problem.eot.renderer(rgba, problem.eot.pixels, views)
        margins = problem.objective.compute_margin(
            MeanColorClassifier.forward(None, images), soft=True
        )
        return problem.compute_distance(patch) - margins.mean()

    counter = CompileCounter()
    compiled_loss = torch.compile(compute_loss, fullgraph=True, backend=counter)
    replay_buffer = ReplayBuffer(optimizer.config.replay, problem.eot.sampler, frame_seed=None)
    params, _ = replay_buffer.sample_batches(2, range(STEP_COUNT), optimizer.generator)
    for step_params in params.split(2):
        batch = problem.eot.prepare_batch(step_params, [preprocessing], alpha.shape[2:])
        patch = torch.rand_like(problem.reference).requires_grad_()
        views = batch.tensors[preprocessing]
        assert torch.allclose(compiled_loss(patch, views), compute_loss(patch, views))
    assert counter.frame_count == 1


def test_eot_module_compiles_to_one_graph_for_all_calls():
    counter = CompileCounter()
    eot = physpatch.EOT()
    compiled_eot = torch.compile(eot, fullgraph=True, backend=counter)
    patch, images = torch.rand(3, 16, 16, requires_grad=True), torch.rand(2, 3, 32, 32)
    for seed in range(STEP_COUNT):
        torch.manual_seed(seed)
        expected = eot(patch, images)
        torch.manual_seed(seed)
        assert torch.allclose(compiled_eot(patch, images), expected, atol=1e-5)
    assert counter.frame_count == 1
