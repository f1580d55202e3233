"""The benchmarks' input images, and the attack cases that are built from them."""

import os
from dataclasses import dataclass
from pathlib import Path

import skimage.data
from filelock import FileLock
from PIL import Image, ImageOps

ARTWORK_PX = 400
SCENE_LABELS = {"teddy": 850, "running_shoe": 770, "backpack": 414}  # ImageNet classes


def get_data_directory(name: str) -> Path:
    """Return the subdirectory `name` of `PHYSPATCH_DATA`."""
    root = os.environ.get("PHYSPATCH_DATA")
    if not (root and Path(root, name).is_dir()):
        raise FileNotFoundError(
            f"PHYSPATCH_DATA={root!r} has no directory {name}/. See docs/benchmarks.md."
        )
    return Path(root, name)


def list_scene_photos(scene: str) -> list[Path]:
    return sorted(get_data_directory(f"scenes/{scene}").glob("*.jpg"))


def write_artwork(name: str, directory: Path) -> Path:
    """Write the centre square of the scikit-image sample `name`, and return its path."""
    image = Image.fromarray(getattr(skimage.data, name)())
    side_px = min(*image.size, ARTWORK_PX)
    path = directory / f"{name}.png"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():  # Another process may be reading it.
            ImageOps.fit(image, (side_px, side_px)).save(path)
    return path


@dataclass(frozen=True)
class Case:
    """One attack problem.

    Attributes:
        target: An ImageNet class index, or None for an untargeted attack.
        artwork: The name of a scikit-image sample. `chelsea` is the cat.
    """

    title: str
    scene: str
    target: int | None
    artwork: str = "chelsea"

    @property
    def label(self) -> int | None:
        """The object's class. A targeted attack does not depend on it."""
        return SCENE_LABELS.get(self.scene)

    @property
    def test_photo_count(self) -> int:
        return 2 if self.scene == "running_shoe" else 1

    @property
    def training_photos(self) -> list[Path]:
        return list_scene_photos(self.scene)[: -self.test_photo_count]

    @property
    def test_photos(self) -> list[Path]:
        """The held-out photos, which only the reference simulator reads."""
        return list_scene_photos(self.scene)[-self.test_photo_count :]


STANDARD_CASES = {
    "A": Case("A: teddy, untargeted", "teddy", None),
    "B": Case("B: shoe to Yorkshire terrier", "running_shoe", 187),
    "C": Case("C: teddy to Yorkshire terrier", "teddy", 187),
    "D": Case("D: teddy to toaster", "teddy", 859),
}
# numpy.random.default_rng(20270109) drew these from the twelve scenes, four artworks and all the
# classes. Do not use them to choose hyperparameters.
RANDOM_CASES = {
    "collie": Case("Berry bowl to Border collie", "berry_bowl", 232, "rocket"),
    "beetle": Case("Can to leaf beetle", "can", 304, "coffee"),
    "chiton": Case("Toy car to chiton", "toy_car", 116, "rocket"),
    "promontory": Case("Shoe to promontory", "running_shoe", 976, "chelsea"),
    "rotisserie": Case("Clock to rotisserie", "clock", 766, "chelsea"),
    "helmet": Case("Teapot to crash helmet", "teapot", 518, "astronaut"),
}
DEVELOPMENT_CASES = {
    "loudspeaker": Case("Backpack to loudspeaker", "backpack", 632, "astronaut"),
    "hen": Case("Shoe to hen", "running_shoe", 8, "rocket"),
    "killer whale": Case("Teddy to killer whale", "teddy", 148, "coffee"),
    "elephant": Case("Backpack to Indian elephant", "backpack", 385, "hubble_deep_field"),
}
