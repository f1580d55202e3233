"""Lookup of classes by name and by index."""

import pytest

from physpatch import UserError
from physpatch.models import classes
from physpatch.models.classes import ClassNames

IMAGENET_CLASSES = ClassNames.create_default(1000)


@pytest.mark.parametrize("query", ["Yorkshire terrier", "YORKSHIRE_TERRIER", "187", 187])
def test_find_index_accepts_name_or_index(query):
    assert IMAGENET_CLASSES.find_index(query) == 187


@pytest.mark.parametrize(
    ("query", "suggestion"), [("crane", "134.*517"), ("yorkshire terier", "187"), ("1000", "below")]
)
def test_ambiguous_or_unknown_class_error_lists_suggestions(query, suggestion):
    with pytest.raises(UserError, match=suggestion):
        IMAGENET_CLASSES.find_index(query)


def test_numeric_name_that_is_also_an_index_is_rejected():
    speed_limits = ClassNames(("30", "2", "50"))
    assert [speed_limits.find_index(query) for query in ("50", "index 2", 2)] == [2, 2, 2]
    with pytest.raises(UserError, match="both an index and the name"):
        speed_limits.find_index("2")


def test_find_index_normalizes_unicode():
    assert ClassNames(("plain", "cr\u00e8me")).find_index("CRE\u0300ME") == 1


def test_lookup_of_all_classes_has_linear_complexity(monkeypatch):
    hashed_names = []

    class CountingString(str):
        def __hash__(self):
            hashed_names.append(self)
            return super().__hash__()

    monkeypatch.setattr(classes, "_normalize_name", CountingString)
    names = [f"species {index}" for index in range(1000)]
    assert list(map(ClassNames(tuple(names)).find_index, names)) == list(range(1000))
    assert len(hashed_names) < 10 * len(names)
