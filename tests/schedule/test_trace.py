import json
import pickle
from pathlib import Path

import pytest

from sketchtune import Schedule, ScheduleError, Trace, parse
from tests.programs import extents, matmul, row_sums


@pytest.fixture
def sch():
    sch = Schedule(matmul(relu=True), seed=3)
    i, j, _ = sch.get_loops(sch.get_sblock("C"))
    outer, _ = sch.split(i, sch.sample_perfect_tile(i, 2))
    sch.reverse_compute_at("D", outer)
    copy = sch.cache_read("C", "B", "local")
    sch.transform_layout(copy, "B_local", lambda k, j: (j // 4, 13 - k, j % 4))
    sch.compute_at("B_local", sch.sample_compute_location(copy, decision=-1))
    sch.annotate("C", "note", [sch.sample_categorical([2, 4], [0.5, 0.5]), {"rv": "b0"}, "it's\n"])
    sch.vectorize(j)
    return sch


def replayed(trace, func):
    trace.apply_to_schedule(sch := Schedule(func))
    return sch


def test_a_trace_survives_json_and_pickle(sch):
    for trace in (Trace.from_json(json.loads(json.dumps(sch.trace.as_json()))), pickle.loads(pickle.dumps(sch.trace))):
        assert trace == sch.trace and replayed(trace, sch.original).func == sch.func


def test_a_pickled_schedule_goes_on_where_it_was_in_each_function(sch):
    sch.trace.apply_to_schedule(both := Schedule({"main": sch.original, "rows": row_sums(), "untouched": matmul()}))
    both.work_on("rows")
    both.parallel(both.get_loops(both.get_output_blocks("root")[0])[0])
    again = pickle.loads(pickle.dumps(both))
    assert (again.func_working_on, again.trace, dict(again.mod)) == ("rows", both.trace, dict(both.mod))
    again.work_on("main")
    assert (again.trace, again.func) == (sch.trace, sch.func)


def test_a_stored_pickle_of_a_schedule_opens():
    sch = pickle.loads((Path(__file__).parent / "formats" / "schedule-1.pickle").read_bytes())
    assert [sch.get(loop).extent for loop in sch.get_loops("y")] == [2, 4, 4]


def test_a_trace_prints_as_python_that_repeats_it(sch):
    again = Schedule(sch.original)
    exec(str(sch.trace), {"sch": again})
    assert again.func == sch.func and again.trace == sch.trace


def test_a_trace_replays_on_the_same_program_with_other_names(sch):
    renamed = parse(sch.original.script().replace("B[", "W[").replace("B:", "W:").replace('"C"', '"product"'))
    other = replayed(sch.trace, renamed)
    assert other.func == sch.func and '"W_local"' in other.func.script()


def test_a_replay_that_is_refused_changes_nothing(sch):
    other = Schedule(row_sums())
    with pytest.raises(ScheduleError):
        sch.trace.apply_to_schedule(other)
    assert other.func is other.original and not other.trace.instructions


@pytest.mark.parametrize(
    "data",
    [
        [["copy", {}, None, None]],
        [["__init__", {"func": 1}, None, None]],
        [["parallel", {"loop": {"rv": "l9"}}, None, None]],
        [["get_block", {"name); import os; (": 1}, "b0", None]],
        [["get_block", {}, "b0", None]],
        [["split"]],
        7,
    ],
)
def test_a_damaged_trace_is_refused(data):
    with pytest.raises(ScheduleError):
        replayed(Trace.from_json(data), matmul())


def test_the_same_seed_draws_the_same_and_a_wrong_decision_is_refused():
    draws = []
    for seed in (1, 1, 2):
        sch = Schedule(matmul(720), seed=seed)
        i, _, _ = sch.get_loops("C")
        draws.append([sch.get(factor) for factor in sch.sample_perfect_tile(i, 4)])
    assert draws[0] == draws[1] != draws[2]
    with pytest.raises(ScheduleError, match="4 positive factors of 720"):
        sch.sample_perfect_tile(i, 4, decision=[2, 3, 4, 5])


def test_a_copy_goes_its_own_way():
    sch = Schedule(matmul(), debug_mask="all")
    i, _, _ = sch.get_loops("C")
    (copy := sch.copy()).split(i, [None, 4])
    assert extents(sch, "C") == [12, 10, 14] and extents(copy, "C") == [3, 4, 10, 14]
    assert copy.mod["main"] is copy.func


def test_blocks_are_found_by_name_and_by_dataflow():
    sch = Schedule(matmul(relu=True))
    assert [sch.get(block).name for block in sch.get_child_blocks("root")] == ["C", "D"]
    assert [sch.get(block).name for block in sch.get_consumers("C") + sch.get_producers("D")] == ["D", "C"]
    with pytest.raises(ScheduleError, match="the blocks are root, C, D"):
        sch.get_block("E")
