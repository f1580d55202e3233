"""`physpatch.attack`, mostly on a toy model for which the optimal perturbation is known."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor
from skimage import data
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.attacks import registry
from physpatch.reporting.images import NORM_COLORS
from tests.support.attack_data import (
    IMAGE_SIZE,
    read_csv_rows,
    read_delta,
    read_pixels,
    read_png_files,
    write_margin_dataset,
)
from tests.support.toy import TOY_OPTIONS

RESNET18 = "resnet18.a1_in1k"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_margin_dataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture
def run_attack(dataset, tiny_prior, tmp_path):
    """A function that attacks the toy model, into the subdirectory `out` of `tmp_path`."""

    def attack_toy_model(method, out="out", images=dataset, **options):
        options = TOY_OPTIONS | {"prior": tiny_prior} | options
        return physpatch.attack(method, images, out=tmp_path / out, **options)

    return attack_toy_model


def get_image_result(result, filename):
    return next(image for image in result.images if image.file == filename)


def test_pgd_succeeds_only_where_margin_is_below_twice_epsilon(run_attack):
    result = run_attack("pgd", eps="16/255", early_stop=False)
    failures = [image.file for image in result.images if not image.outputs["adversarial"].success]
    assert failures == ["red/margin60.png", "red/mislabelled.png"]
    assert (result.n, result.success_rate) == (4, 0.75)
    assert (result.clean_accuracy.success_rate, result.robust_accuracy.success_rate) == (0.8, 0.2)
    assert (read_delta(result, "red/margin60.png")[..., :2] == (-16, 16)).all()
    assert not read_delta(result, "red/mislabelled.png").any()


def test_early_stopping_ends_each_image_at_first_success(run_attack):
    result = run_attack("pgd", step_size="2/255")
    assert np.abs(read_delta(result, "red/margin6.png")).max() == 4
    assert get_image_result(result, "red/margin6.png").steps == 2
    assert get_image_result(result, "red/margin60.png").steps == 10


def test_epsilon_bounds_pixel_values_before_normalization(tmp_path):
    Image.fromarray(data.coffee()).save(tmp_path / "coffee.jpg")
    result = physpatch.attack(
        "pgd",
        tmp_path / "coffee.jpg",
        out=tmp_path / "out",
        model=RESNET18,
        eps="4/255",
        early_stop=False,
        target="toaster",
    )
    assert np.abs(read_delta(result, "coffee.png")).max() == 4
    assert result.images[0].outputs["adversarial"].answer.name == "toaster"


@pytest.mark.parametrize(("norm", "order", "dual_order"), [("l2", 2, 2), ("l1", 1, np.inf)])
def test_pgd_reaches_optimum_of_linear_model(run_attack, norm, order, dual_order):
    torch.manual_seed(0)
    linear = nn.Linear(3 * 32 * 32, 2)
    linear.bias.data = torch.tensor([2.5, 0])
    margin_gradient = (linear.weight[1] - linear.weight[0]).detach().numpy()
    epsilon = 2
    model = nn.Sequential(nn.Flatten(), linear)
    result = run_attack("pgd", model=model, classes=None, label=0, norm=norm, eps=epsilon, steps=20)

    delta = read_delta(result, "red/margin20.png").transpose(2, 0, 1).ravel() / 255
    max_margin_increase = epsilon * np.linalg.norm(margin_gradient, dual_order)
    assert np.linalg.norm(delta, order) <= epsilon + 1e-6
    assert 0.95 * max_margin_increase < delta @ margin_gradient <= max_margin_increase


def test_image_of_target_class_is_excluded_from_success_rate(run_attack):
    result = run_attack("pgd", target="blue", eps="100/255")
    assert (result.n, result.success_rate) == (3, 1)
    assert get_image_result(result, "2/margin8.png").status == "already the target"


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.5), ("l1", 9)])
def test_mpa_with_one_norm_equals_pgd(run_attack, norm, eps):
    mpa_result = run_attack("mpa", "mpa", **{f"eps_{norm}": eps})
    pgd_result = run_attack("pgd", "pgd", norm=norm, eps=eps, steps=20)
    assert read_png_files(mpa_result) == read_png_files(pgd_result)


@pytest.mark.parametrize("inner_steps", [0, 3])
def test_mpa_bounds_each_partial_perturbation_by_its_epsilon(run_attack, inner_steps):
    result = run_attack("mpa", eps_linf="2/255", eps_l2=0.5, eps_l1=3, inner_steps=inner_steps)
    image_result = get_image_result(result, "red/margin60.png")
    for norm, epsilon in result.attack.budgets.items():
        assert 0 < image_result.shares[norm] <= epsilon * (1 + 1e-5)
    assert image_result.outputs["adversarial"].distortion["linf"] > 2 / 255

    # Only the l1 step can change a pixel by more than 30 levels.
    is_l1_pixel = np.abs(read_delta(result, "red/margin60.png")).max(2) > 30
    norm_map = read_pixels(result, "norms", "red/margin60.png")
    assert is_l1_pixel.any()
    assert (norm_map[is_l1_pixel] == ImageColor.getrgb(NORM_COLORS["l1"])).all()


@pytest.mark.parametrize("method", ["msd", "worst"])
def test_multi_norm_baseline_selects_only_effective_norm(run_attack, method):
    # An l2 epsilon of 3 overcomes a margin of 3 * 255 * sqrt(2 / 1024) = 34 levels.
    result = run_attack(method, eps_linf="1/255", eps_l2=3, eps_l1=1)
    assert result.success_rate == 0.75
    assert all(image.outputs["adversarial"].distortion["l2"] <= 3.00001 for image in result.images)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("pgd", {}),
        ("diff-pgd", {}),
        ("diff-pgd", {"preset": "paper", "steps": 2}),
        ("diff-pgd", {"norm": "l2"}),
        ("style", {"style_steps": 3}),
        ("advcam", {"style_steps": 3}),
    ],
)
def test_pixels_outside_mask_are_unchanged(run_attack, toy_inputs, tmp_path, method, options):
    mask = Image.new("L", IMAGE_SIZE)
    mask.paste(255, (0, 0, 20, 32))
    mask.save(tmp_path / "mask.png")
    if "style_steps" in options:
        options = options | {"style": toy_inputs.art, "features": RESNET18}
    result = run_attack(method, mask=tmp_path / "mask.png", **options)
    for output_name in result.outputs:
        delta = read_delta(result, "red/margin20.png", output_name)
        assert delta[:, :20].any()
        assert not delta[:, 20:].any()


def test_style_mask_selects_region_of_style_image(run_attack, dataset, tmp_path):
    style_image = Image.new("RGB", (64, 32), "blue")
    style_image.paste("yellow", (0, 0, 32, 32))
    style_image.save(tmp_path / "style.png")
    style_mask = Image.new("L", (64, 32))
    style_mask.paste(255, (40, 0, 64, 32))
    style_mask.save(tmp_path / "mask.png")
    result = run_attack(
        "style",
        images=dataset / "red/margin20.png",
        features=RESNET18,
        style=tmp_path / "style.png",
        style_mask=tmp_path / "mask.png",
    )
    styled = read_pixels(result, "styled", "margin20.png")
    assert styled.mean((0, 1)).argmax() == 2
    assert np.abs(read_pixels(result, "adversarial", "margin20.png") - styled).max() <= 16


def test_style_image_is_required_only_by_style_attacks(run_attack, toy_inputs):
    with pytest.raises(UserError, match="advcam attack requires a style image"):
        run_attack("advcam")
    with pytest.raises(UserError, match="pgd attack has no option style"):
        run_attack("pgd", style=toy_inputs.art)


def test_sdedit_noise_depends_on_seed_but_not_on_batch(run_attack, dataset):
    def purify_image(out, images, filename, seed):
        result = run_attack("diff-pgd", out, images, seed=seed, steps=1)
        return read_pixels(result, "purified", filename)

    image_path = dataset / "red/margin20.png"
    batched = purify_image("batched", dataset, "red/margin20.png", seed=0)
    unbatched = purify_image("unbatched", image_path, "margin20.png", seed=0)
    reseeded = purify_image("reseeded", image_path, "margin20.png", seed=1)
    assert np.abs(batched - unbatched).mean() < 0.5
    assert np.abs(batched - reseeded).mean() > 5


def test_interrupted_attack_resumes_only_with_same_settings(run_attack, monkeypatch):
    monkeypatch.setattr("physpatch.runs.attacks.dataset.MAX_BATCH_SIZE", 2)
    expected = run_attack("pgd", "uninterrupted")
    batch_sizes = []
    original_run_attack = registry.run_attack

    def interrupt_second_batch(batch, config, networks):
        batch_sizes.append(len(batch))
        if len(batch_sizes) == 2:
            raise KeyboardInterrupt
        return original_run_attack(batch, config, networks)

    monkeypatch.setattr(registry, "run_attack", interrupt_second_batch)
    with pytest.raises(KeyboardInterrupt):
        run_attack("pgd")
    with pytest.raises(UserError, match="different settings"):
        run_attack("pgd", steps=3)
    # Another device selects another batch size, which must not change the chunks.
    monkeypatch.setattr("physpatch.runs.attacks.dataset.MAX_BATCH_SIZE", 4)
    resumed = run_attack("pgd")
    assert len(batch_sizes) == 3
    assert read_png_files(resumed) == read_png_files(expected)
    assert read_csv_rows(resumed.folder) == read_csv_rows(expected.folder)


def test_unreadable_file_is_reported_and_other_files_are_attacked(run_attack, dataset, tmp_path):
    directory = shutil.copytree(dataset / "red", tmp_path / "flat")
    (directory / "corrupt.jpg").write_bytes(b"\xff\xd8 not a photo")
    Image.open(directory / "margin20.png").save(directory / "margin20.bmp")
    result = run_attack("pgd", images=directory)
    assert [unreadable.file for unreadable in result.unreadable] == ["corrupt.jpg"]
    filenames = {image.file for image in result.images}
    assert {"margin20.bmp.png", "margin20.png.png", "margin60.png"} < filenames
    assert str(tmp_path) not in (result.folder / "results.json").read_text()


def test_no_output_directory_is_created_without_readable_image(run_attack, tmp_path):
    (tmp_path / "corrupt.jpg").touch()
    with pytest.raises(UserError, match=r"corrupt\.jpg"):
        run_attack("pgd", images=tmp_path / "corrupt.jpg")
    assert not (tmp_path / "out").exists()


def test_synset_directory_name_is_used_as_label(tmp_path):
    class_directory = tmp_path / "images/n07920052"
    class_directory.mkdir(parents=True)
    Image.fromarray(data.coffee()).save(class_directory / "a.jpg")
    result = physpatch.attack("pgd", tmp_path / "images", out=tmp_path / "out", model=RESNET18)
    assert (result.images[0].label.index, result.n, result.success_rate) == (967, 1, 1)
