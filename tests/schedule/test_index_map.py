import json

import numpy as np
import pytest

from sketchtune import Schedule, ScheduleError, T, Trace
from tests.programs import assert_computes, extents, matmul


def computed_from_samples():
    sch = Schedule(matmul())
    i, j, _ = sch.get_loops("C")
    _, middle, inner = sch.sample_perfect_tile(i, 3, decision=[2, 3, 2])
    sch.split(i, [None, middle * inner])
    sch.split(j, [None, T.min(12 // inner + 1, 5)])
    sch.annotate("C", "key", [inner - 1])
    sch.transform_layout("C", "A", lambda i, k: (i // middle, k, i % middle))
    return sch


def summary(sch):
    assert_computes(sch, np.matmul)
    return extents(sch, "C")[:4], sch.get("C").definition.attrs["key"], sch.func.root.allocs[0].shape


def test_a_replay_works_out_arithmetic_from_its_own_draws():
    sch = computed_from_samples()
    assert summary(sch) == ([2, 6, 2, 5], [1], (4, 14, 3))
    (site,) = [inst for inst in sch.trace.insts if inst.kind.name == "SamplePerfectTile"]
    assert sch.trace.get_decision(site) == [2, 3, 2]
    stored = json.dumps(sch.trace.with_decision(site, [1, 2, 6]).as_json())
    Trace.from_json(json.loads(stored)).apply_to_schedule(other := Schedule(matmul()))
    assert other.trace.as_json() == json.loads(stored)
    assert summary(other) == ([1, 12, 4, 3], [5], (6, 14, 2))


def test_a_trace_prints_its_arithmetic_as_python():
    sch, again = computed_from_samples(), Schedule(matmul())
    exec(str(sch.trace), {"sch": again, "T": T})
    assert again.func == sch.func and again.trace == sch.trace


def test_get_gives_the_value_of_arithmetic():
    sch = Schedule(matmul())
    outer, inner = sch.sample_perfect_tile(sch.get_loops("C")[0], 2, decision=[3, 4])
    assert sch.get(outer * inner - 20 % inner + 1) == 13


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (lambda sch, number: number / 2, "no whole number"),
        (lambda sch, number: number * sch.sample_choice("word", ["a", "b"]), "must be an integer"),
        (lambda sch, number: number + Schedule(matmul()).sample_categorical([1], [1]), "another schedule"),
    ],
)
def test_arithmetic_that_gives_no_factor_is_refused(factor, message):
    sch = Schedule(matmul())
    with pytest.raises(ScheduleError, match=message):
        sch.split(sch.get_loops("C")[0], [None, factor(sch, sch.sample_categorical([4], [1]))])
