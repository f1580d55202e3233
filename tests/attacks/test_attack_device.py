"""Digital attacks on the simulated device: agreement with the CPU, and transfer counts."""

import pytest
import torch
from PIL import Image
from torch import nn

import physpatch
from physpatch.attacks import registry
from physpatch.attacks.base import AttackBatch, AuxiliaryNetworks
from physpatch.diffusion.prior import load_prior
from physpatch.losses.style import StyleReference
from tests.support.attack_data import read_csv_rows, read_png_files, write_margin_dataset
from tests.support.simulated_device import DEVICE, simulate_device
from tests.support.toy import TOY_OPTIONS, MeanColorClassifier

pytestmark = pytest.mark.skipif(DEVICE is None, reason="A real accelerator is registered.")

STEP_COUNT = 20
# With one level a step, the images stop at steps 0, 2, 7, 12 and 17, and the last never does.
RED_LEVELS = [120, 130, 140, 150, 160, 250]


def make_images(repeat_count=1):
    colors = torch.tensor([[red, 127, 60] for red in RED_LEVELS * repeat_count]) / 255
    return colors[..., None, None].repeat(1, 1, 8, 8)


@pytest.fixture(autouse=True)
def use_float32_on_cpu(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@pytest.mark.parametrize(
    ("name", "options", "early_stop"),
    [
        ("PGD", {"eps": 20 / 255, "step_size": 1 / 255, "quantize": True}, True),
        ("PGD", {"random_start": True, "target": 1}, False),
        ("MPA", {"eps_linf": 0.05, "eps_l1": 10}, True),
    ],
)
def test_tensor_attack_agrees_with_cpu_with_few_transfers(name, options, early_stop):
    def run_attack(device, repeat_count, counts):
        model = nn.Sequential(nn.BatchNorm2d(3), MeanColorClassifier()).to(device)
        attack = getattr(physpatch, name)(model, steps=STEP_COUNT, early_stop=early_stop, **options)
        images = make_images(repeat_count).to(device)
        labels = torch.zeros(len(images), dtype=torch.long, device=device)
        attack(images[:1], labels[:1])  # The first call runs the gradient check.
        counts.clear()
        return attack(images, labels), dict(counts)

    expected, _ = run_attack("cpu", 1, {})
    with simulate_device() as counts:
        actual, small_counts = run_attack(DEVICE, 1, counts)
        assert actual.device == DEVICE
        torch.testing.assert_close(actual.cpu(), expected)
        if not early_stop:
            assert run_attack(DEVICE, 2, counts)[1] == small_counts
    assert small_counts.get("upload", 0) <= STEP_COUNT
    assert small_counts["download"] <= STEP_COUNT


def test_output_is_on_device_of_images_when_model_is_elsewhere():
    with simulate_device():
        model = nn.Sequential(nn.BatchNorm2d(3), MeanColorClassifier()).to(DEVICE)
        assert physpatch.PGD(model, steps=1)(make_images(), [0] * 6).is_cpu


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("diff-pgd", {"steps": STEP_COUNT, "early_stop": True, "refresh": 3}),
        ("diff-pgd", {"steps": STEP_COUNT, "early_stop": True, "refresh": 1}),
        ("msd", {"eps_linf": 0.2, "eps_l2": 1}),
        ("worst", {"eps_linf": 0.1, "steps": STEP_COUNT}),
        ("style", {"style_steps": STEP_COUNT, "steps": 2}),
        ("advcam", {"style_steps": STEP_COUNT}),
    ],
)
def test_attack_loop_agrees_with_cpu_with_few_transfers(method, options, tiny_prior):
    config = registry.get_config_class(method).from_options((8, 8), **options)

    def run_attack(device, counts):
        images = make_images().to(device)
        model = physpatch.load_model(MeanColorClassifier(), input_size=8, device=str(device))
        networks = AuxiliaryNetworks(
            prior=load_prior(str(tiny_prior), device) if config.uses_prior else None,
            style=StyleReference.from_tensor(images[:1].flip(1), None, lambda inputs: [inputs]),
        )
        labels = torch.zeros(len(images), dtype=torch.long, device=device)
        mask = torch.ones_like(images[:, :1])
        batch = AttackBatch(images, labels, None, mask, 0, model.prepare_gradients(images))
        counts.clear()
        return registry.run_attack(batch, config, networks), dict(counts)

    expected, _ = run_attack(torch.device("cpu"), {})
    with simulate_device() as counts:
        actual, transfer_counts = run_attack(DEVICE, counts)
        assert actual.step_counts.tolist() == expected.step_counts.tolist()
        torch.testing.assert_close(actual.adversarial.cpu(), expected.adversarial)
        for name, images in expected.extra_images.items():
            torch.testing.assert_close(actual.extra_images[name].cpu(), images, rtol=0, atol=1e-3)
    assert transfer_counts.get("upload", 0) <= STEP_COUNT
    assert transfer_counts["download"] <= STEP_COUNT


def test_attack_and_compare_commands_agree_with_cpu(tmp_path):
    dataset = write_margin_dataset(tmp_path / "dataset")
    mask = Image.new("L", (32, 32))
    mask.paste(255, (0, 0, 32, 24))

    def run_commands(device):
        options = TOY_OPTIONS | {"device": device}
        result = physpatch.attack(
            "mpa", dataset, out=tmp_path / device, mask=mask, steps=3, **options
        )
        comparison = physpatch.compare(
            dataset,
            out=tmp_path / f"{device}-table",
            attacks=["pgd"],
            defences=["none", "jpeg"],
            steps=2,
            **options,
        )
        cells = [row.cells for row in comparison.rows]
        return read_png_files(result), read_csv_rows(result.folder), cells, comparison.curves

    expected = run_commands("cpu")
    with simulate_device():
        assert run_commands(DEVICE.type) == expected
