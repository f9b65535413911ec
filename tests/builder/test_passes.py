"""The log of what each lowering pass did."""

import ast
import logging
from collections import Counter
from random import Random

import pytest

import sketchtune
from sketchtune import PrimFunc, Schedule, Target, workloads
from sketchtune.builder import compile_func
from sketchtune.builder.cpu.lower import PASSES
from sketchtune.builder.cuda.lower import PASSES as CUDA_PASSES
from sketchtune.builder.passes import run_passes
from tests.fuzz.programs import Program
from tests.fuzz.schedules import schedule_at_random

CPU = Target("cpu", arch="x86-64-v3", cores=2, l2_bytes=4096)
SMALL = workloads.get("GMM", m=8, n=16, k=8)
SCATTER = """
def scatter(I: T.Buffer((8,), "int32"), Y: T.Buffer((8,), "float32")):
    marks = T.alloc_buffer((8,), "float32")
    for i in range(8):
        marks[I[i]] = 1.0
    for i in range(8):
        Y[i] = marks[i]
"""


@pytest.fixture
def logged(caplog):
    """Gives the name of each pass that has been logged, with the program after it."""
    caplog.set_level(logging.DEBUG, "sketchtune.builder")

    def read():
        messages = (record.getMessage().split(":\n", 1) for record in caplog.records if " after " in record.msg)
        return [(heading.rpartition(" ")[2], listing) for heading, listing in messages]

    return read


def test_the_program_is_shown_after_just_the_passes_that_changed_it(logged, caplog):
    compile_func(SMALL, CPU)
    shown = dict(logged())
    assert list(shown) == [each.__name__ for each in PASSES if each.__name__ in shown]
    assert "T.axis" not in shown["open_blocks"] and "T.Buffer((128,)" in shown["flatten_buffers"]
    assert not {"note_alignments", "check_indices", "split_tails"} & shown.keys()
    assert "GMM after open_blocks:\n@T.prim_func\ndef GMM(" in caplog.text


def test_nothing_is_printed_while_the_log_is_off(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sketchtune.builder")
    monkeypatch.setattr(PrimFunc, "script", lambda func: pytest.fail("the program was printed"))
    compile_func(SMALL, CPU)


def test_the_log_does_not_change_the_code(caplog):
    func = sketchtune.design_space(workloads.get("SFM", m=8, n=100), CPU)[0].sample(0).func
    quiet = compile_func(func, CPU).source
    caplog.set_level(logging.DEBUG, "sketchtune.builder")
    assert compile_func(func, CPU).source == quiet


def test_the_program_prints_after_every_pass_of_the_cpu(logged):
    funcs = [
        workloads.get("ATT", heads=1, seq=100, dim=32),
        workloads.get("C2D", h=30, w=30, co=16),
        workloads.get("DENSE", m=64, n=256, k=256).with_attr("layout_free_buffers", [1]),
        workloads.get("GMM", dtype="int8"),
        workloads.get("LNORM", m=16),
    ]
    for func in funcs:
        for sketch in sketchtune.design_space(func, CPU)[:3]:
            compile_func(sketch.candidate(Random(0), {}).func, CPU)
    compile_func(sketchtune.parse(SCATTER), CPU)
    for seed in range(60):
        rng = Random(seed)
        sch = Schedule(sketchtune.parse(Program(rng).script()))
        schedule_at_random(sch, rng, 8, Counter())
        run_passes(sch.func, CPU, PASSES)
    assert all(ast.parse(listing) for _, listing in logged())
    # Which of the other passes have work to do depends on the rules.
    assert {"clear_buffers", "check_indices", "split_tails", "prefetch_lines"} <= dict(logged()).keys()


def test_notes_that_are_keyed_by_buffers_do_not_stop_the_printer(logged):
    sch = Schedule(workloads.get("TBG", seq=8, heads=1, dim=8))
    for name in ("query_T", "value_T"):
        sch.storage_align(name, 0, 2, 16, 4)
    compile_func(sch.func, CPU)
    gpu = Target("cuda", arch="sm_90")
    for sketch in sketchtune.design_space(workloads.get("GMM", dtype="float16"), gpu):
        run_passes(sketch.sample(0).func, gpu, CUDA_PASSES)
    assert "plan_shared" in dict(logged())
