"""Fixtures and settings for the whole test suite."""

import os
import sys
from types import SimpleNamespace

import pillow_heif
import pytest
from hypothesis import settings

import physpatch
from tests.support.images import make_noisy_image
from tests.support.networks import make_tiny_unet
from tests.support.toy import TOY_OPTIONS

pytest_plugins = ["tests.support.schedules", "tests.support.simulated_device"]

# The tests write HEIF files through Pillow, and physpatch does not register the plugin.
pillow_heif.register_heif_opener()
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    # The xdist workers inherit this variable. torch's thread pools are slow on shared cores.
    if config.getoption("numprocesses"):
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def toy_inputs(tmp_path_factory):
    """Three photos that the toy model classifies as red, and neutral grey artwork."""
    directory = tmp_path_factory.mktemp("inputs")
    photo_directory = directory / "photos"
    photo_directory.mkdir()
    for seed in range(3):
        make_noisy_image((130, 126, 122), seed=seed).save(photo_directory / f"{seed}.png")
    make_noisy_image((128, 128, 128), (40, 30)).save(directory / "art.png")
    return SimpleNamespace(photos=photo_directory, art=directory / "art.png")


@pytest.fixture(scope="session")
def tiny_prior(tmp_path_factory):
    """The directory of a randomly initialised diffusers pipeline."""
    from diffusers import DDPMPipeline, DDPMScheduler

    directory = tmp_path_factory.mktemp("prior")
    DDPMPipeline(make_tiny_unet(), DDPMScheduler()).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def optimize_toy(toy_inputs, tiny_prior):
    """A function that runs `physpatch.optimize` on the toy model, from red to green."""
    defaults = {"art": toy_inputs.art, "target": "green", "prior": tiny_prior, "scale": (0.4, 0.5)}

    def optimize_patch(out, **options):
        return physpatch.optimize(toy_inputs.photos, out=out, **TOY_OPTIONS | defaults | options)

    return optimize_patch


@pytest.fixture(scope="session")
def toy_run(optimize_toy, tmp_path_factory):
    """One finished run with the default schedule. Tests must not modify its directory."""
    return optimize_toy(tmp_path_factory.mktemp("run"))


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the command line in this process and captures its output."""
    from physpatch.cli.main import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["physpatch", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(exit_code=exit_info.value.code, stdout=stdout, stderr=stderr)

    return run_command
