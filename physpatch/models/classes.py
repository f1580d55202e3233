"""Class names, and lookup of a class by name, synonym, WordNet id or index."""

import difflib
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from physpatch.errors import UserError, format_option
from physpatch.io.class_files import read_class_names
from physpatch.io.files import PathLike

MAX_SUGGESTIONS = 6
MIN_SUGGESTION_SIMILARITY = 0.7
MIN_MATCHING_NAME_FRACTION = 0.98  # Publishers spell a few class names differently.
IMAGENET_CLASS_COUNT = 1000
INDEX_PREFIX = "index "  # "index 2" selects by index even if a class is named "2".


@dataclass(frozen=True)
class ClassNames:
    """One description for each output of a model. Commas in a description separate synonyms."""

    descriptions: tuple[str, ...]

    @classmethod
    def create_default(cls, count: int) -> "ClassNames":
        """Return the ImageNet subset that has `count` classes, or else numbered names."""
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if count == IMAGENET_CLASS_COUNT + 1:  # TensorFlow models prepend a background class.
            return cls(("background", *cls.create_default(IMAGENET_CLASS_COUNT).descriptions))
        if subset := infer_imagenet_subset({"num_classes": count}):
            return cls(tuple(ImageNetInfo(subset).label_descriptions()))
        return cls.create_numbered(count)

    @classmethod
    def create_coco(cls, count: int) -> "ClassNames":
        """Return COCO's names if `count` is 91 (with unused ids) or 80, or else numbered names."""
        from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

        all_names = tuple(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"])
        used_names = tuple(name for name in all_names[1:] if name != "N/A")
        for names in all_names, used_names:
            if len(names) == count:
                return cls(names)
        return cls.create_numbered(count)

    @classmethod
    def create_numbered(cls, count: int) -> "ClassNames":
        return cls(tuple(f"class {index}" for index in range(count)))

    @classmethod
    def from_option(cls, names: PathLike | Sequence[str]) -> "ClassNames":
        """Parse the `classes` option, which is a sequence of names or the path of a class file."""
        if isinstance(names, str | os.PathLike):
            names = read_class_names(names)
        classes = cls(tuple(names))
        if not classes:
            raise UserError(
                f"{format_option('classes')} contains no names.\n"
                "List one name for each class of the model."
            )
        return classes

    def __len__(self) -> int:
        return len(self.descriptions)

    @property
    def has_names(self) -> bool:
        """False if the classes are only numbered."""
        return self != ClassNames.create_numbered(len(self))

    def get_name(self, index: int) -> str:
        """Return the first synonym of the class at `index`."""
        return self.descriptions[index].split(",")[0].strip()

    def find_index(self, query: str | int) -> int:
        """Return the index of the class that `query` identifies.

        Args:
            query: A name, synonym, WordNet id or index. Matching is case-insensitive.

        Raises:
            UserError: If `query` matches no class or is ambiguous.
        """
        key = _normalize_name(str(query))
        matches = [] if isinstance(query, int) else self._indices_by_name.get(key, [])
        if key.isdecimal() and int(key) < len(self) and not str(query).startswith("-"):
            if matches in ([], [int(key)]):
                return int(key)
            raise UserError(
                f"'{query}' is both an index and the name of class {matches[0]}.\n"
                f"Use '{INDEX_PREFIX}{int(key)}' or '{INDEX_PREFIX}{matches[0]}'."
            )
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise UserError(f"'{query}' names several classes.\n{self._format_choices(matches)}")
        if key in self._indices_by_synset:
            return self._indices_by_synset[key]
        if key.startswith(INDEX_PREFIX) and key.removeprefix(INDEX_PREFIX).isdecimal():
            return self.find_index(int(key.removeprefix(INDEX_PREFIX)))
        if suggestions := self._find_similar_classes(key):
            hint = self._format_choices(suggestions)
        else:
            hint = f"Use a class name, or an index below {len(self)}."
        raise UserError(f"The model has no class '{query}'.\n{hint}")

    def is_compatible_with(self, other: "ClassNames") -> bool:
        """Return whether each index denotes the same class in `other`."""
        if len(self) != len(other):
            return False
        match_count = sum(
            _normalize_name(self.get_name(index)) == _normalize_name(other.get_name(index))
            for index in range(len(self))
        )
        return match_count >= MIN_MATCHING_NAME_FRACTION * len(self)

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        """The classes that have each normalised description or synonym, in ascending order."""
        indices: dict[str, list[int]] = {}
        for index, description in enumerate(self.descriptions):
            for name in set(map(_normalize_name, (description, *description.split(",")))):
                indices.setdefault(name, []).append(index)
        return indices

    @cached_property
    def _indices_by_synset(self) -> dict[str, int]:
        """The index of each WordNet id, such as n01440764. It is empty except for ImageNet."""
        from timm.data import ImageNetInfo, infer_imagenet_subset

        offset = 1 if len(self) == IMAGENET_CLASS_COUNT + 1 else 0
        subset = infer_imagenet_subset({"num_classes": len(self) - offset})
        if not (subset and self.is_compatible_with(ClassNames.create_default(len(self)))):
            return {}
        synsets = ImageNetInfo(subset).label_names()
        return {synset: index for index, synset in enumerate(synsets, offset)}

    def _find_similar_classes(self, key: str) -> list[int]:
        """Return the classes whose name contains `key` as whole words, and then fuzzy matches."""
        names = sorted(self._indices_by_name)
        similar_names = [name for name in names if f" {key} " in f" {name} "]
        similar_names += difflib.get_close_matches(
            key, names, MAX_SUGGESTIONS, cutoff=MIN_SUGGESTION_SIMILARITY
        )
        return [index for name in similar_names for index in self._indices_by_name[name]]

    def _format_choices(self, indices: list[int]) -> str:
        unique_indices = list(dict.fromkeys(indices))[:MAX_SUGGESTIONS]
        choices = "; ".join(f"{index} {self.get_name(index)}" for index in unique_indices)
        return f"Select one of these by index: {choices}."


def _normalize_name(name: str) -> str:
    # macOS file names are decomposed (NFD), so an accent is a separate code point.
    name = unicodedata.normalize("NFKC", name)
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())
