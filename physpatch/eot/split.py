"""The split of the backgrounds into training and test photos."""

from collections.abc import Sequence
from dataclasses import replace

from physpatch.eot.backgrounds import Background, sort_by_content
from physpatch.imaging.hashing import is_same_thumbnail

# With fewer photos, a test split would add more variance than it removes bias.
MIN_PHOTOS_FOR_TEST_SPLIT = 12
TEST_FRACTION = 1 / 3


def group_duplicates(backgrounds: Sequence[Background]) -> list[int]:
    """Return a group index for each photo, which is equal for duplicates.

    Groups are numbered in `sort_by_content` order.
    """
    group_hashes: list[str] = []
    group_indices = [0] * len(backgrounds)
    for index in sort_by_content(backgrounds):
        thumbnail_hash = backgrounds[index].thumbnail_hash
        matches = [is_same_thumbnail(thumbnail_hash, group_hash) for group_hash in group_hashes]
        if any(matches):
            group_indices[index] = matches.index(True)
        else:
            group_indices[index] = len(group_hashes)
            group_hashes.append(thumbnail_hash)
    return group_indices


def assign_test_split(backgrounds: Sequence[Background]) -> list[Background]:
    """Set `held_out` on `TEST_FRACTION` of the distinct photos, and on their duplicates.

    With fewer than `MIN_PHOTOS_FOR_TEST_SPLIT` distinct photos, none is held out.
    """
    group_indices = group_duplicates(backgrounds)
    group_count = len(set(group_indices))
    has_enough_photos = group_count >= MIN_PHOTOS_FOR_TEST_SPLIT
    test_group_count = round(TEST_FRACTION * group_count) if has_enough_photos else 0
    return [
        replace(background, held_out=group_index < test_group_count)
        for background, group_index in zip(backgrounds, group_indices, strict=True)
    ]
