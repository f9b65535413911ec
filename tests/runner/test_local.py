import os
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

from sketchtune import workloads
from sketchtune.builder import compile_func
from sketchtune.errors import Error
from sketchtune.language.func import parse
from sketchtune.runner.local import LocalRunner
from sketchtune.runtime.kernel import Kernel
from sketchtune.schedule.schedule import Schedule
from sketchtune.schedule.trace import Trace
from tests.processes import in_session, sessions_started_by, survivors

FUNC = workloads.get("GMM", m=32, n=32, k=32)
SIGNATURE = "def f(X: T.Buffer((1, 32, 32)), Y: T.Buffer((1, 32, 32)), Z: T.Buffer(({},))):\n"
CRASHES = SIGNATURE.format(2**45) + f"  Z[{2**45 - 1}] = 1"
HANGS = SIGNATURE.format(1024) + f"  for i in range({2**40}):\n    Z[0] = T.sin(Z[0])"
# Its one call takes hours.
ENDLESS = f"""
def f(A: T.Buffer((1,))):
    for i in range({2**40}):
        A[0] = T.sin(A[0])
"""


def vectorized(lanes, func=FUNC):
    schedule = Schedule(func)
    *_, j, k = schedule.get_loops(schedule.get_child_blocks(schedule.get_block("root"))[0])
    _, inner = schedule.split(j, [None, lanes])
    schedule.reorder(k, inner)
    schedule.vectorize(inner)
    return schedule.trace


def measure(runner, traces, **options):
    return [result for _, result in sorted(runner.measure(traces, **options))]


@pytest.fixture(scope="module")
def runner():
    with LocalRunner(FUNC, "cpu", workers=2) as runner:
        yield runner


@pytest.fixture
def pass_off(runner, monkeypatch):
    """Make the next candidate that is built come out as the code of another program. Gives what is still unused."""

    def plant(script):
        planted, collect = [compile_func(parse(script))], runner._builder._as_build

        def as_build(outcome):
            code, key = collect(outcome)
            return planted.pop() if planted else code, key

        monkeypatch.setattr(runner._builder, "_as_build", as_build)
        return planted

    return plant


def test_each_trace_is_measured_and_the_checked_code_handed_back(runner):
    traces = [vectorized(lanes) for lanes in (2, 4, 8)]
    assert [(result.latency > 0, result.error) for result in measure(runner, traces)] == [(True, None)] * 3
    a, b = np.random.default_rng(0).standard_normal((2, 1, 32, 32), np.float32)
    np.testing.assert_allclose(Kernel(FUNC, runner.compiled(traces[1]))(a, b), a @ b, atol=1e-4)
    assert runner.compiled(vectorized(3)) is None


def test_identical_code_is_timed_once(runner):
    annotated = Schedule(FUNC)
    annotated.annotate(annotated.get_block("root"), "note", 1)
    first, second = measure(runner, [Schedule(FUNC).trace, annotated.trace])
    assert first is second


def test_a_trace_that_does_not_replay_is_a_failed_build(runner):
    bad = Trace.from_json([["get_block", {"name": "nothing"}, "b0", None]])
    failed, fine = measure(runner, [bad, vectorized(4)])
    assert failed.error.startswith("build:") and "nothing" in failed.error
    assert fine.error is None
    assert [result.cause for _, result in sorted(runner.compare([bad, vectorized(5)]).items())] == ["build", None]


@pytest.mark.parametrize(
    ("script", "kind", "lanes"),
    [
        (CRASHES, "crash:", (6, 7)),
        (HANGS, "timeout:", (9, 10)),
        (SIGNATURE.format(1024) + "  Z[0] = 1", "mismatch:", (11, 12)),
    ],
    ids=["crash", "hang", "wrong"],
)
def test_a_bad_kernel_costs_one_trial(runner, pass_off, script, kind, lanes):
    pass_off(script)
    errors = [result.error for result in measure(runner, list(map(vectorized, lanes)), best=0.05)]
    assert errors.count(None) == 1
    assert next(filter(None, errors)).startswith(kind)


def test_with_no_best_a_slow_candidate_gives_way_to_the_others(runner, pass_off):
    pass_off(HANGS.replace("sin", "cos"))
    results = [result for _, result in runner.measure([vectorized(13), vectorized(14)])]
    assert results[0].error is None
    assert results[1].error.startswith("timeout:")


def test_the_deadline_cuts_a_kernel_short_and_the_runner_goes_on(runner, pass_off):
    unused, seconds = pass_off(HANGS.replace("sin", "tanh")), 0.25
    while unused:  # On a busy machine the deadline may come during the build, and leave the hang for the next one.
        assert measure(runner, [vectorized(15)], deadline=time.monotonic() + (seconds := 2 * seconds)) == []
    assert measure(runner, [vectorized(15)], deadline=time.monotonic() - 1) == []
    assert measure(runner, [vectorized(15)])[0].error is None


def test_the_deadline_holds_while_the_reference_is_being_made():
    with LocalRunner(parse(ENDLESS), "cpu") as runner:
        assert measure(runner, [Trace()], deadline=time.monotonic() + 1.5) == []


def test_a_build_is_cut_off_by_the_timeout():
    schedule = Schedule(FUNC)
    for loop in schedule.get_loops(schedule.get_child_blocks(schedule.get_block("root"))[0])[-2:]:
        schedule.unroll(loop)
    with LocalRunner(FUNC, "cpu", timeout=1e-4) as runner:
        assert measure(runner, [schedule.trace])[0].error == "timeout: the build took too long"


def test_an_error_of_the_reference_reaches_the_caller_every_time():
    func = parse("def f(A: T.Buffer((1,)), B: T.Buffer((1,))):\n  B[0] = T.sqrt(T.sin(A[0]) - 0.9999)")
    with LocalRunner(func, "cpu", cold_cache=True) as runner:
        for _ in range(2):
            with pytest.raises(Error, match="inputs="):
                measure(runner, [Trace()])
    with LocalRunner(func, "cpu", cold_cache=True, inputs={"A": np.float32([1.57])}) as runner:
        assert measure(runner, [Trace()])[0].latency > 0


def test_a_workload_larger_than_memory_is_refused_at_once():
    with pytest.raises(Error, match=r"GiB.*tune a smaller size"):
        LocalRunner(workloads.get("GMM", m=2**22, n=2**22, k=1), "cpu")


@pytest.mark.parametrize("option", [{"rtol": -1}, {"atol": "1"}, {"timeout": 0}, {"workers": 0}, {"workers": 1.5}])
def test_a_bad_option_is_named(option):
    with pytest.raises(Error, match=next(iter(option))):
        LocalRunner(FUNC, "cpu", **option)


# It has no `__main__` guard.
USER = f"""
import signal
from sketchtune import workloads
from sketchtune.builder import compile_func
from sketchtune import parse
from sketchtune import Trace
from sketchtune.runner.local import Bench, LocalRunner

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with it ignored
runner = LocalRunner(workloads.get("GMM", m=32, n=32, k=32), "cpu")
list(runner.measure([Trace()]))
hangs = compile_func(parse({HANGS!r}))
try:
    print(flush=True)
    runner._run(Bench.trial, Trace(), hangs, 20, None, deadline=float('inf'))
except KeyboardInterrupt:
    print(runner.compare([Trace()])[0].latency > 0, flush=True)
"""


@pytest.mark.parametrize(
    ("number", "output"), [(signal.SIGKILL, ""), (signal.SIGINT, "True\n")], ids=["kill", "ctrl-c"]
)
def test_workers_ignore_ctrl_c_and_end_with_their_parent(tmp_path, number, output):
    (tmp_path / "user.py").write_text(USER)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, tmp_path / "user.py"], **options) as user:
        assert user.stdout.readline() == "\n"
        (session,) = sessions_started_by(user.pid)
        time.sleep(0.2)
        assert len(in_session(session)) >= 3
        os.killpg(user.pid, number)
        assert user.communicate(timeout=30)[0] == output
    assert survivors([session]) == []


def test_runners_share_one_interpreter_and_each_takes_its_own_workers_away(runner):
    measure(runner, [vectorized(2), vectorized(4)])
    sessions = sessions_started_by(os.getpid())
    before = {pid for session in sessions for pid in in_session(session)}
    for seconds in (0, 0.2):
        with LocalRunner(parse(ENDLESS), "cpu"):
            time.sleep(seconds)
            assert sessions_started_by(os.getpid()) == sessions
    assert measure(runner, [vectorized(16)])[0].error is None
    assert survivors(sessions, spared=before) == []


def test_the_wait_for_builders_goes_to_the_caller_s_own_work(runner):
    answers = [False, True]
    assert all(
        result.latency for result in measure(runner, [vectorized(n) for n in range(17, 21)], meanwhile=answers.pop)
    )
    assert answers == []


def test_a_trace_that_changes_a_type_is_checked_on_reals():
    func = workloads.get("GMM", m=8, n=8, k=8)
    schedule = Schedule(func)
    copy = schedule.cache_read(schedule.get_child_blocks(schedule.get_block("root"))[0], 0, "global")
    schedule.unsafe_set_dtype(copy, 0, "float16")
    with LocalRunner(func, "cpu") as runner:
        assert measure(runner, [Trace()])[0].error is None
        assert runner.compare([schedule.trace])[0].cause == "mismatch"
        assert measure(runner, [schedule.trace])[0].error.startswith("mismatch:")


def test_a_candidate_that_holds_a_huge_intermediate_is_refused_once_another_does_without():
    body = "S = T.alloc_buffer((8192, 8192))\n"
    body += 'for i, j in T.grid(8192, 8192):\n with T.block("S"):\n  a, b = T.axis.remap("SS", [i, j])\n'
    body += "  S[a, b] = A[a] * A[b]\n"
    body += 'for i in range(8192):\n with T.block("B"):\n  a = T.axis.remap("S", [i])\n  B[a] = S[a, 8191 - a]'
    func = parse("def f(A: T.Buffer((8192,)), B: T.Buffer((8192,))):\n" + textwrap.indent(body, "  "))
    (fused := Schedule(func)).compute_inline("S")
    with LocalRunner(func, "cpu") as runner:
        lean = measure(runner, [fused.trace])[0]
        assert lean.error is None
        heavy = measure(runner, [Trace()], best=lean.latency)[0]
    assert heavy.error == "build: it needs a workspace of 256 MiB, and other candidates do without"


def test_a_candidate_with_a_huge_workspace_is_refused_before_it_runs():
    func = workloads.get("GMM", m=1024, n=1024, k=1024)
    schedule = Schedule(func)
    schedule.rfactor(schedule.get_loops(schedule.get_child_blocks(schedule.get_block("root"))[0])[-1], 0)
    with LocalRunner(func, "cpu") as runner:
        assert measure(runner, [schedule.trace])[0].error.startswith("build: it needs a workspace of 4.0 GiB")


def test_the_death_of_an_idle_worker_is_no_candidate_s_fault(runner):
    measure(runner, [vectorized(21)])
    (timer,) = runner._reference.idle_forks
    os.kill(timer.pid, signal.SIGKILL)
    timer.connection.poll(10)
    assert measure(runner, [vectorized(22)])[0].error is None
