import numpy as np
import pytest
from PIL import Image

import physpatch
from physpatch import UserError
from physpatch.io.discovery import find_media
from physpatch.io.video import iter_sampled_frames
from tests.support.images import make_noisy_image
from tests.support.photos import GREEN, RED, encode_video, write_video
from tests.support.toy import TOY_OPTIONS


def make_green_frames(duration_s):
    """Return frames at a constant 25 per second, keyed by their timestamps in milliseconds."""
    return {40 * index: make_noisy_image(GREEN, seed=index) for index in range(25 * duration_s)}


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_truncated_video_is_rejected(tmp_path, suffix):
    video = tmp_path / f"clip.{suffix}"
    if suffix == "avi":
        write_video(video, [np.asarray(make_noisy_image(GREEN))] * 40)
    else:
        encode_video(video, make_green_frames(4))
    assert len(list(iter_sampled_frames(video))) == 8
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=r"Cannot read.*clip"):
        physpatch.evaluate(video, label=0, **TOY_OPTIONS)


def test_variable_frame_rate_video_is_sampled_by_timestamp(tmp_path):
    """One second of green takes 25 frames, and the three seconds of red take only 7."""
    red_frames = {time_ms: make_noisy_image(RED) for time_ms in (*range(1000, 4000, 500), 3960)}
    video = encode_video(tmp_path / "clip.mp4", make_green_frames(1) | red_frames)
    assert physpatch.evaluate(video, label="red", **TOY_OPTIONS).success_rate == 0.25


def test_live_photo_clip_is_skipped_only_if_short_and_unlisted(tmp_path):
    for stem, duration_s in ("live", 2), ("walk", 6):
        make_noisy_image(RED).save(tmp_path / f"{stem}.jpg")
        encode_video(tmp_path / f"{stem}.mp4", make_green_frames(duration_s))
    assert [path.name for path in find_media(tmp_path)] == ["live.jpg", "walk.jpg", "walk.mp4"]
    assert len(find_media([tmp_path / "live.jpg", tmp_path / "live.mp4"])) == 2


def test_hdr_tone_mapping_preserves_highlights(tmp_path):
    gradient = Image.linear_gradient("L").convert("RGB")
    hlg_bt2020_tags = {"color_trc": 18, "color_primaries": 9, "colorspace": 9}
    video = encode_video(
        tmp_path / "a.mkv", {0: gradient}, "ffv1", "yuv420p10le", **hlg_bt2020_tags
    )
    ((_, frame),) = iter_sampled_frames(video)
    gray_levels = np.asarray(frame.convert("L"))[:, 100].astype(int)
    assert (np.diff(gray_levels[160:250:15]) > 1).all()
