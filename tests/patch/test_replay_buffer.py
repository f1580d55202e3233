import pytest
import torch

from physpatch.patch.config import ReplayConfig
from physpatch.patch.replay_buffer import ReplayBuffer
from tests.support.threshold_problem import ThresholdProblem

CONFIG = ReplayConfig(capacity=8, min_size=4)
SAMPLER = ThresholdProblem().eot.sampler


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def replay_buffer():
    return ReplayBuffer(CONFIG, SAMPLER, frame_seed=0)


def test_sample_hard_example_removes_view_with_lowest_margin(replay_buffer, generator):
    views = SAMPLER.sample(4, generator)
    replay_buffer.add_views(views, torch.tensor([30.0, 30, -30, 30]))
    assert replay_buffer.sample_hard_examples(1, generator).noise_seed == views.noise_seed[2]
    assert len(replay_buffer) == 3


@pytest.mark.parametrize(("stored_count", "expected_fresh_count"), [(3, 4), (4, 2)])
def test_replay_starts_at_min_size(replay_buffer, generator, stored_count, expected_fresh_count):
    replay_buffer.add_views(SAMPLER.sample(stored_count, generator), torch.zeros(stored_count))
    views, fresh_count = replay_buffer.sample_batches(4, range(1), generator)
    assert len(views) == 4
    assert fresh_count == expected_fresh_count


def test_size_is_limited_to_capacity(replay_buffer, generator):
    replay_buffer.add_views(SAMPLER.sample(20, generator), torch.zeros(20))
    assert len(replay_buffer) == CONFIG.capacity


def test_fresh_views_reuse_clean_frames_with_new_poses(replay_buffer, generator):
    views, _ = replay_buffer.sample_batches(30, range(100, 101), generator)
    assert len(views.noise_seed.unique()) <= CONFIG.frame_count
    assert len(views.scale.unique()) == 30


def test_each_batch_of_block_has_its_fresh_views_before_its_replayed_views(generator):
    replay_buffer = ReplayBuffer(CONFIG, SAMPLER, frame_seed=None)
    stored_views = SAMPLER.sample(6, generator)
    replay_buffer.add_views(stored_views, torch.zeros(6))
    views, _ = replay_buffer.sample_batches(4, range(3), generator)
    is_replayed = torch.isin(views.noise_seed, stored_views.noise_seed)
    assert is_replayed.tolist() == [False, False, True, True] * 3
    assert len(views.noise_seed.unique()) == 12
