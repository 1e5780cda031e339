import pytest

from asyncinfer._scheduling import Costs, Form

from .simulation import SimulatedLoop

RATES = pytest.mark.parametrize("hz", [30, 60, 144])


def test_slices_start_only_where_they_fit():
    loop = SimulatedLoop(work_ms=12)
    job = loop.submit([1, 2, 2, 1, 3])
    loop.run(4)
    assert job.frames_used == [0, 0, 1, 1, 2]
    assert loop.late == []


def test_an_oversized_slice_starts_at_the_top_of_a_gap():
    loop = SimulatedLoop(work_ms=12, slowdown=(1, 1))
    job = loop.submit([1, 2, 9, 1])
    loop.run(4)
    assert job.frames_used == [0, 0, 1, 2]
    assert job.starts_ms[2] % 16 == pytest.approx(12)


@RATES
def test_where_overlap_harms_it_keeps_to_the_gaps_and_fills_them(hz):
    loop = SimulatedLoop(hz, work_ms=700 / hz)
    loop.saturate([0.5] * 20)
    loop.run(200)
    late, share = loop.run(1500)
    assert loop.scheduler.frames.period_ms == pytest.approx(1000 / hz, rel=0.02)
    assert late <= 0.004
    assert share > 0.85 * 0.3 - 0.5 * hz / 1000


@RATES
def test_where_overlap_is_harmless_it_takes_all_the_time(hz):
    loop = SimulatedLoop(hz, work_ms=300 / hz, slowdown=(1, 1.2))
    loop.saturate()
    loop.run(100)
    late, share = loop.run(300)
    assert (late, loop.scheduler.mode(loop.now_ms)) == (0, "overlap")
    assert share > 0.97


def test_it_overlaps_narrowly_where_only_that_is_harmless():
    loop = SimulatedLoop(60, work_ms=12, slowdown=(1.05, 2))
    loop.saturate()
    loop.run(200)
    late, share = loop.run(1500)
    assert late <= 0.004
    assert share > 0.55  # The gaps alone hold 0.28.


def test_it_leaves_overlap_at_the_first_late_frame_and_returns_when_frames_lighten():
    loop = SimulatedLoop(60, work_ms=4, slowdown=(2, 2))
    loop.saturate()
    loop.run(200)
    loop.work_ms = 12
    loop.run(8)
    assert len(loop.late) <= 2  # A slice is still running as the second begins.
    assert loop.scheduler.mode(loop.now_ms) == "gaps only"
    loop.run(300)
    loop.work_ms = 4
    loop.run(1500)
    assert loop.run(400)[1] > 0.95


def forms_in_frames(job, since_ms=0):
    starts = zip(job.grants, job.starts_ms, strict=True)
    return {grant.form for grant, at in starts if at > since_ms and at % (1000 / 60) < 3}


def test_wide_overlap_is_not_tried_beside_a_busy_host():
    loop = SimulatedLoop(60, work_ms=9, tail_ms=4, slowdown=(1, 1))
    job = loop.submit([1] * 3000)
    loop.run(200)
    assert forms_in_frames(job) == {Form.NARROW}


def test_wide_overlap_is_judged_by_the_heavy_frames_among_light_ones():
    loop = SimulatedLoop(60, slowdown=(1, 1.5))
    job = loop.submit([1] * 9000)
    for _ in range(10):
        for loop.work_ms, frames in ((14, 3), (4, 27)):
            loop.run(frames)
    assert (forms_in_frames(job), loop.late) == ({Form.NARROW}, [])


def test_what_was_learnt_under_each_load_is_kept():
    loop = SimulatedLoop(60, slowdown=(2, 2))
    loop.saturate()
    for loop.work_ms in (12, 4) * 3:
        loop.run(400)
    loop.work_ms = 12
    assert loop.run(400)[0] <= 0.01
    loop.work_ms = 4
    loop.run(12)
    assert loop.run(30)[1] > 0.8


def test_a_load_that_rises_costs_one_frame_where_narrow_overlap_is_harmless():
    loop = SimulatedLoop(60, work_ms=4, slowdown=(1.05, 2))
    loop.saturate()
    loop.run(200)
    loop.work_ms = 12
    loop.run(100)
    assert loop.late == [200]


def test_where_the_gaps_are_as_often_late_overlap_goes_on():
    loop = SimulatedLoop(60, work_ms=13, slowdown=(1, 2), hitches=0.1)
    loop.saturate()
    loop.run(300)
    assert loop.run(1500)[1] > 0.42  # The gaps alone hold 0.25.


def test_a_starved_run_narrows_the_next_ones_for_longer_each_time():
    loop = SimulatedLoop(60, work_ms=4, slowdown=(1, 1))
    job, scheduler = loop.submit([1] * 9000), loop.scheduler
    loop.run(100)
    assert not scheduler.watch(job.grants[-1], loop.now_ms - 20, loop.now_ms)
    assert not scheduler.crowding.holds(loop.now_ms)
    for frames in (30, 60, 120):
        scheduler.watch(job.grants[-1], loop.now_ms - 100, loop.now_ms)
        loop.run(1)
        before = len(job.grants)
        loop.run(frames - 2)
        assert {grant.form for grant in job.grants[before:]} == {Form.NARROW}
        loop.run(3)
        assert job.grants[-3].form is Form.WIDE


@RATES
def test_a_waiting_worker_looks_for_marks_a_few_times_a_frame(hz):
    loop = SimulatedLoop(hz, work_ms=700 / hz, budget_ms=0.01)
    loop.saturate()
    loop.run(20)
    looks = loop.looks
    loop.run(50)
    assert 50 <= loop.looks - looks <= 200
    looks = loop.looks
    loop.pause(220)
    assert loop.looks - looks < 70


def test_frames_that_are_late_for_their_own_reasons_cost_little_inference():
    loop = SimulatedLoop(60, work_ms=5, slowdown=(1, 1), hitches=0.02)
    loop.saturate()
    assert loop.run(3000)[1] > 0.85


@RATES
def test_jitter_is_not_taken_for_harm(hz):
    loop = SimulatedLoop(hz, work_ms=300 / hz, slowdown=(1, 1), jitter_ms=150 / hz)
    loop.saturate()
    loop.run(100)
    assert loop.run(600)[1] > 0.9
    assert loop.scheduler.frames.period_ms == pytest.approx(1000 / hz, rel=0.08)


def test_jitter_narrows_the_gap():
    loop = SimulatedLoop(60, work_ms=12, jitter_ms=1.5)
    loop.saturate()
    loop.run(200)
    late, share = loop.run(1000)
    assert late <= 0.005
    assert share > 0.1


def test_a_vsync_wait_inside_the_frame_is_found_and_used():
    loop = SimulatedLoop(60, work_ms=4, vsync="inside", slowdown=(1.2, 1.5))
    loop.saturate()
    loop.run(100)
    late, share = loop.run(300)
    assert late == 0
    assert share > 0.9


@pytest.mark.parametrize("work_ms", [4, 100])
def test_an_uncapped_loop_keeps_its_pace_and_inference_its_floor(work_ms):
    loop = SimulatedLoop(work_ms=work_ms, vsync=None, slowdown=(2, 2))
    loop.saturate()
    loop.run(60)
    began_ms = loop.now_ms
    _, share = loop.run(300)
    assert 0.04 < share < 0.13
    assert (loop.now_ms - began_ms) / 300 < work_ms * 1.09


def test_a_fall_to_half_rate_that_inference_causes_is_not_learnt_as_normal():
    loop = SimulatedLoop(60, work_ms=8, tail_ms=7, tail_is_seen=False, slowdown=(2, 2))
    loop.saturate([0.5] * 20)
    loop.run(600)
    assert loop.scheduler.frames.period_ms == pytest.approx(1000 / 60, rel=0.02)


def test_a_fall_to_half_rate_of_the_hosts_own_is_followed_and_so_is_recovery():
    loop = SimulatedLoop(60, work_ms=12)
    loop.saturate()
    loop.run(50)
    loop.work_ms = 22
    loop.run(60)
    assert loop.scheduler.frames.period_ms == pytest.approx(1000 / 30, rel=0.02)
    assert loop.run(100)[1] > 0.25
    loop.work_ms = 12
    loop.run(30)
    assert loop.scheduler.frames.period_ms == pytest.approx(1000 / 60, rel=0.02)


def test_a_given_rate_is_used_from_the_first_frame():
    assert SimulatedLoop(60, fps=60).scheduler.frames.period_ms == pytest.approx(
        1000 / 60, rel=0.01
    )
    assert SimulatedLoop(240, work_ms=1, fps=60).scheduler.frames.period_ms == 1000 / 60


def test_the_gap_opens_when_the_hosts_threads_have_finished():
    loop = SimulatedLoop(work_ms=6, tail_ms=5)
    job = loop.submit([2, 2, 2])
    loop.run(3)
    assert [round(start % 16, 1) for start in job.starts_ms] == [11, 13, 11]


def test_threads_that_work_inside_the_frame_do_not_delay_the_gap():
    loop = SimulatedLoop(work_ms=9, threads=8, cores=8)
    job = loop.submit([2, 2, 2])
    loop.run(1)
    assert [round(start % 16, 1) for start in job.starts_ms] == [9, 11, 13]


def test_the_budget_is_for_every_frame_when_they_outrun_the_given_rate():
    loop = SimulatedLoop(125, work_ms=1, fps=30, budget_ms=2, slowdown=(1, 1))
    loop.saturate()
    assert loop.run(500)[1] == pytest.approx(0.25, abs=0.02)


def test_a_gpu_waits_for_measured_rendering_then_gets_the_gaps_slices_at_once():
    loop = SimulatedLoop(work_ms=2, tail_ms=9, tail_is_seen=False, on_gpu=True)
    loop.scheduler.gpu_tail_ms = 9
    job = loop.submit([1.2] * 10)
    loop.run(4)
    assert [grant.slices for grant in job.grants] == [4, 4, 2]
    assert {round(start % 16, 1) for start in job.starts_ms} == {11}
    assert loop.late == []


def test_unseen_rendering_is_learnt_from_late_frames():
    loop = SimulatedLoop(60, work_ms=2, tail_ms=7, tail_is_seen=False, on_gpu=True)
    loop.saturate()
    loop.run(200)
    late, share = loop.run(1500)
    assert late <= 0.005
    assert share > 0.3


def test_a_gpu_has_a_bounded_amount_in_flight():
    loop = SimulatedLoop(on_gpu=True)
    loop.pause(300)
    job = loop.submit([1] * 20)
    loop.pause(30)
    assert [grant.slices for grant in job.grants] == [8, 8, 4]


def test_frames_that_stop_give_full_speed_and_frames_that_resume_are_protected():
    loop = SimulatedLoop(work_ms=12)
    loop.pause(260)
    job = loop.submit([2] * 10)
    job.may_run_whole = True
    loop.pause(20)
    assert job.ended_in is not None
    assert {(grant.form, grant.polite) for grant in job.grants} == {(Form.WIDE, False)}
    job = loop.submit([2] * 6)
    loop.run(3)
    assert job.frames_used == [0, 0, 1, 1, 2, 2]


def test_a_loop_that_stops_after_every_frame_is_no_loop():
    loop = SimulatedLoop(1000 / 251, work_ms=0.5)
    loop.saturate()
    loop.run(3)
    assert loop.run(5)[1] > 0.95


def test_frames_long_gone_allow_a_whole_run():
    loop = SimulatedLoop()
    loop.pause(6000)
    job = loop.submit([2] * 10)
    job.may_run_whole = True
    loop.pause(21)
    assert [grant.form for grant in job.grants] == [Form.WHOLE]


def test_long_harmless_overlap_runs_uncut_and_the_first_harm_is_regretted():
    loop = SimulatedLoop(60, work_ms=4, slowdown=(2, 2))
    loop.saturate()
    loop.run(200)
    job = loop.submit([2] * 100, priority=1)
    job.may_run_whole = True
    loop.run(3)
    (grant,) = job.grants
    assert (grant.form, grant.polite) == (Form.WHOLE, True)
    assert not loop.scheduler.watch(grant, job.starts_ms[0], loop.now_ms)
    assert loop.scheduler.watch(grant, job.starts_ms[0] - 3000, loop.now_ms)  # Starved.
    loop.work_ms = 12
    loop.run(2)
    assert loop.scheduler.watch(grant, job.starts_ms[0], loop.now_ms)


def test_costs_that_change_are_followed_within_two_jobs_and_back():
    loop, costs = SimulatedLoop(work_ms=12, slowdown=(1, 1), on_gpu=True), Costs([0.5] * 8)
    for factor, slices_per_gap in ((5, 1), (1, 8)):
        loop.cost_factor = factor
        for _ in range(3):
            job = loop.submit([0.5] * 8, costs)
            loop.run(10)
        assert costs.wide_ms == pytest.approx([0.5 * factor] * 8)
        assert job.frames_used.count(job.frames_used[0]) == slices_per_gap


def test_one_preempted_run_changes_no_estimate():
    costs = Costs([1.0])
    costs.learn(Form.WIDE, 0, 1, 40)
    assert costs.wide_ms == [1.0]


@pytest.mark.parametrize("hz", [30, 144])
def test_many_cheap_nodes_finish_in_a_few_frames_within_the_budget(hz):
    loop = SimulatedLoop(hz, work_ms=2, budget_ms=4)
    job = loop.submit([2] * 5)
    loop.run(5)
    assert job.frames_used == [0, 0, 1, 1, 2]


def test_the_budget_caps_the_average_even_with_longer_slices():
    loop = SimulatedLoop(work_ms=2, budget_ms=1, slowdown=(1, 1))
    loop.saturate([3] * 10)
    assert loop.run(600)[1] * 16 == pytest.approx(1, rel=0.3)
    assert loop.computed_ms <= 603


def test_a_starved_polite_lane_still_gets_the_floor():
    loop = SimulatedLoop(60, work_ms=4, slowdown=(1, 1))
    loop.polite_factor = 300  # Other programs have every core.
    loop.saturate([2] * 10)
    assert loop.run(1200)[1] > 0.04


def test_a_host_that_waits_inside_a_frame_does_not_starve_its_job():
    loop = SimulatedLoop(work_ms=12)
    job = loop.submit([2] * 10)
    loop.scheduler.mark(True, loop.now_ms)
    loop.scheduler.hurry(job)
    loop.pause(20)
    assert job.ended_in == 0


def test_a_tiny_urgent_job_ends_in_its_own_frame_beside_a_heavy_one():
    loop = SimulatedLoop(work_ms=12)
    loop.saturate([2] * 50)
    for frame in range(40):
        policy = loop.submit([0.1], flow=1, priority=9)
        loop.run(1)
        assert policy.ended_in == frame


def test_a_higher_priority_comes_in_at_the_next_slice():
    loop = SimulatedLoop()
    loop.pause(300)
    slow = loop.submit([2] * 10)
    loop.pause(3)
    urgent = loop.submit([2, 2], priority=1)
    loop.pause(30)
    assert urgent.starts_ms[0] - slow.starts_ms[0] == pytest.approx(4)
    assert slow.starts_ms[2] - slow.starts_ms[0] == pytest.approx(8)


def test_models_of_equal_priority_share_the_time():
    loop = SimulatedLoop()
    loop.pause(300)
    backlog = [loop.submit([2] * 10) for _ in range(20)]
    latecomer = loop.submit([1] * 10, flow=1)
    loop.pause(21)
    assert latecomer.ended_in is not None
    assert backlog[0].next in (5, 6)


def test_least_slack_goes_first_and_the_hopeless_are_dropped():
    loop = SimulatedLoop()
    loop.pause(300)
    now_ms = loop.now_ms
    relaxed = loop.submit([1], deadline_ms=now_ms + 10)
    pressed = loop.submit([8], deadline_ms=now_ms + 11)
    doomed = loop.submit([20], deadline_ms=now_ms + 12)
    loop.pause(15)
    assert [job.starts_ms[0] - now_ms for job in (pressed, relaxed)] == pytest.approx([0, 8])
    assert (doomed.dropped_in, doomed.grants) == (0, [])


def test_deadlines_do_not_starve_an_equal_without_one():
    loop = SimulatedLoop()
    loop.pause(300)
    patient = loop.submit([2])
    loop.submit([2] * 500, flow=1, deadline_ms=loop.now_ms + 5000)
    loop.pause(110)
    assert patient.ended_in is not None


def test_planning_runs_in_gaps_only():
    loop = SimulatedLoop(work_ms=10)
    began_ms, scheduler = loop.now_ms, loop.scheduler
    scheduler.mark(True, began_ms)
    assert not scheduler.chore_may_run(began_ms + 5)
    scheduler.mark(False, began_ms + 10)
    assert [scheduler.chore_may_run(began_ms + ms) for ms in (11, 15.9, 300)] == [True, False, True]
