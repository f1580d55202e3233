"""`optimize --universal`, and the commands that take its run."""

import numpy as np
import pytest
from PIL import Image

import physpatch
from physpatch import UserError
from physpatch.patch import batch_size
from physpatch.patch.optimizer import PatchOptimizer
from physpatch.runs.datasets.reader import LabelledDataset
from tests.support.coarse_runs import use_coarse_runs
from tests.support.color_datasets import write_dataset
from tests.support.color_detector import APPLE_COLOR, create_apple_photo, export_detector
from tests.support.images import make_noisy_image
from tests.support.photo_simulator import load_cat_image, make_square_corners, simulate_photo
from tests.support.toy import TOY_MODEL, TOY_OPTIONS

OPTIONS = {"universal": True, "method": "advpatch", "scale": (0.5, 0.6)}


@pytest.fixture(scope="module", autouse=True)
def short_dataset_schedule():
    with use_coarse_runs(), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(batch_size, "DATASET_STEP_RANGE", (24, 24))
        yield


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), range(6))


@pytest.fixture(scope="module")
def targeted_run(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return physpatch.optimize(
        dataset, target="green", digital=True, out=out, **OPTIONS, **TOY_OPTIONS
    )


def test_targeted_patch_succeeds_on_held_out_third(targeted_run):
    run = physpatch.load_run(targeted_run.folder)
    assert run == targeted_run
    assert (run.dataset.training_count, run.n) == (8, 4)  # The six green images are skipped.
    assert run.settings.transforms.digital
    assert run.success_rate > 0.9
    assert run.controls.artwork.success_rate < 0.1
    assert run.aim.summary == "any object misclassified as 'green'"
    assert "Success rate per class" in run.report.read_text()
    assert not (run.folder / "backgrounds").exists()


def test_untargeted_patch_uses_each_images_own_label(tmp_path):
    # Only green is wrong for both classes. Under one shared label, red or blue would do.
    dataset = write_dataset(tmp_path / "data", range(8), labels=[0, 2])
    grey = make_noisy_image((128, 128, 128), (32, 32))
    run = physpatch.optimize(dataset, art=grey, out=tmp_path / "run", **OPTIONS, **TOY_OPTIONS)
    assert np.asarray(Image.open(run.patch))[..., :3].mean((0, 1)).argmax() == 1
    assert run.success_rate > 0.9
    with pytest.raises(UserError, match="Pass label"):
        physpatch.evaluate(dataset / "red", run=run, model=TOY_MODEL)


def test_optimiser_never_reads_test_images_or_their_copies(tmp_path, monkeypatch):
    dataset = write_dataset(tmp_path / "data", range(9), labels=[0])
    for file in list(dataset.glob("red/*.png")):
        Image.open(file).point(lambda level: level + 1).save(file.with_suffix(".bmp"))
    names = []
    read_photo = LabelledDataset.read_photo

    def record_read(self, item):
        names.append(item.source.stem)
        return read_photo(self, item)

    monkeypatch.setattr(LabelledDataset, "read_photo", record_read)
    run = physpatch.optimize(dataset, out=tmp_path / "run", **OPTIONS, **TOY_OPTIONS)
    training_names, test_names = set(names[18 : -run.n]), set(names[-run.n :])
    assert (len(training_names), len(test_names)) == (6, 3)
    assert training_names.isdisjoint(test_names)


def test_interrupted_run_resumes_only_with_same_inputs(dataset, tmp_path, monkeypatch):
    def optimize_dataset(directory, name, **options):
        return physpatch.optimize(directory, out=tmp_path / name, **OPTIONS | TOY_OPTIONS | options)

    take_step = PatchOptimizer.step

    def interrupt_step(optimizer):
        if optimizer.step_count == 6:
            raise KeyboardInterrupt
        take_step(optimizer)

    with monkeypatch.context() as context:
        context.setattr(PatchOptimizer, "step", interrupt_step)
        with pytest.raises(KeyboardInterrupt):
            optimize_dataset(dataset, "resumed")
    for options in {"universal": False}, {}:
        with pytest.raises(UserError, match="different photos"):
            optimize_dataset(dataset / "red", "resumed", **options)
    resumed_patch = optimize_dataset(dataset, "resumed").patch
    assert resumed_patch.read_bytes() == optimize_dataset(dataset, "whole").patch.read_bytes()


def test_score_skips_training_images(targeted_run, dataset):
    result = physpatch.score(targeted_run, on=dataset, model=TOY_MODEL)
    assert (result.n, result.own, result.is_own_model) == (4, targeted_run.rate, True)


def test_run_prints_and_evaluates_without_label(targeted_run, tmp_path):
    assert physpatch.print_sticker(targeted_run, control=True, out=tmp_path / "a.pdf").exists()
    corners = make_square_corners((300, 200), 170)
    patched, control = (
        simulate_photo(image, corners, make_noisy_image((130, 126, 122), (600, 400)))
        for image in (Image.open(targeted_run.patch).convert("RGB"), load_cat_image())
    )
    evaluation = physpatch.evaluate(
        [patched], run=targeted_run, control=[control], model=TOY_MODEL, out=tmp_path / "real"
    )
    assert (evaluation.success_rate, evaluation.control.success_rate) == (1, 0)
    assert evaluation.simulated == targeted_run.rate


def test_evaluate_does_not_suggest_refine_command(targeted_run, run_cli, tmp_path):
    background = make_noisy_image((130, 126, 122), (600, 400))
    photo = simulate_photo(load_cat_image(), make_square_corners((300, 200), 170), background)
    photo.save(tmp_path / "artwork.jpg")
    arguments = tmp_path / "artwork.jpg", "--run", targeted_run.folder, "--model", TOY_MODEL
    result = run_cli("evaluate", *arguments)
    assert "Likely causes of failure" in result.stdout, result.stderr
    assert "physpatch refine" not in result.stdout


def test_unsupported_uses_are_rejected(targeted_run, dataset, tmp_path):
    with pytest.raises(UserError, match="one object"):
        physpatch.refine(targeted_run, dataset / "red", out=tmp_path / "run")
    with pytest.raises(UserError, match="no size search"):
        physpatch.optimize(dataset, universal=True, max_size="100mm", out=tmp_path / "run")
    with pytest.raises(UserError, match="2 usable images"):
        physpatch.optimize(
            sorted(dataset.glob("red/*"))[:2], out=tmp_path / "run", **OPTIONS, **TOY_OPTIONS
        )
    assert not (tmp_path / "run").exists()


def test_patch_hides_annotated_objects_from_detector(tmp_path):
    for name in "images", "labels":
        (tmp_path / "data" / name).mkdir(parents=True)
    for index in range(9):
        left, top = 16 * (index % 3), 32 * (index // 3)
        create_apple_photo((128, 128), (left, top)).save(tmp_path / f"data/images/{index}.png")
        row = f"0 {(left + 32) / 128} {(top + 32) / 128} 0.5 0.5"
        (tmp_path / f"data/labels/{index}.txt").write_text(row)
    run = physpatch.optimize(
        tmp_path / "data",
        art=make_noisy_image(APPLE_COLOR),
        model=export_detector(tmp_path),
        threshold=0.5,
        out=tmp_path / "run",
        **OPTIONS | {"scale": (0.38, 0.42)},
    )
    assert run.aim.summary == "any object not detected"
    assert [(rate.label.name, rate.n) for rate in run.per_class] == [("apple", 3)]
    assert run.success_rate > 0.8
    assert run.controls.bare.success_rate < 0.5
