from PIL import Image

from physpatch.eot.backgrounds import Background
from physpatch.eot.split import assign_test_split


def make_distinct_backgrounds(count):
    return [
        Background(str(index), Image.new("RGB", (8, 8), (20 * index,) * 3))
        for index in range(count)
    ]


def list_held_out_names(backgrounds):
    split = assign_test_split(backgrounds)
    return sorted(background.name for background in split if background.held_out)


def test_split_ignores_input_order_and_groups_duplicates():
    backgrounds = make_distinct_backgrounds(12) * 2
    names = list_held_out_names(backgrounds)
    assert names == list_held_out_names(backgrounds[::-1])
    assert len(names) == 8
    assert len(set(names)) == 4


def test_split_is_empty_below_twelve_distinct_photos():
    assert list_held_out_names(make_distinct_backgrounds(11) * 2) == []
