from physpatch.patch.time_budget import TimeBudget


def create_time_budget(max_seconds):
    """Return a budget after one gradient step of 2 s and another step of 9 s."""
    time_budget = TimeBudget(max_seconds)
    time_budget.record_step(2, is_gradient_step=True)
    time_budget.record_step(9, is_gradient_step=False)
    return time_budget


def test_only_gradient_steps_determine_step_duration():
    time_budget = create_time_budget(100)
    assert time_budget.elapsed_seconds == 11
    assert time_budget.step_seconds == 2


def test_remaining_steps_are_remaining_time_over_step_duration():
    assert create_time_budget(2011).estimate_remaining_steps() == 1000


def test_elapsed_time_restarts_at_first_step_after_resume():
    resumed = TimeBudget(100)
    resumed.load_state_dict(create_time_budget(100).state_dict())
    assert resumed.elapsed_seconds == 11
    resumed.start_timer()
    assert resumed.elapsed_seconds == 0
    assert resumed.step_seconds == 2
