"""Calls as TVM's users write them, and the slips that they make."""

import numpy as np
import pytest

import sketchtune
from sketchtune import Error, Schedule, ScheduleError, T, te
from tests.programs import assert_computes, matmul, two_stages


def test_show_prints_the_program_and_the_trace(capsys):
    sch = Schedule(matmul(), debug_mask="all", enable_check=False)
    sch.get_loops("C")
    sch.mod.show()
    sch.trace.show()
    apart = capsys.readouterr().out
    sch.show()
    assert capsys.readouterr().out == apart == f"{sch.mod.script()}\n{sch.trace}\n"


def test_splitting_or_fusing_a_marked_loop_gives_serial_loops():
    sch = Schedule(matmul())
    i, j, _ = sch.get_loops("C")
    sch.parallel(i)
    sch.vectorize(j)
    outer, inner = sch.split(i, [None, 5])
    assert [sch.get(loop).kind for loop in (outer, sch.fuse(inner, j))] == ["serial", "serial"]
    assert_computes(sch, np.matmul)


def test_primitives_take_typed_constants_and_named_operators():
    sch = Schedule(two_stages())
    _, inner = sch.split(sch.get_loops("B")[0], [None, T.int64(4)])
    sch.annotate(inner, "key", T.int32(3))
    sch.transform_layout("B", ("write", 0), lambda i: (T.floormod(i, 8), i // T.int64(8)))
    assert sch.get(inner).extent == 4 and sch.get(inner).attrs == {"key": 3} and sch.func.root.allocs[0].shape == (8, 9)
    assert_computes(sch, lambda a: a * 2 + 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sch: sch.cache_read("C", 0, "local", "C"), "must be a list"),
        (lambda sch: sch.sample_categorical([1, 2], None), "one probability"),
        (lambda sch: sch.unsafe_set_dtype("B", 0, np.float16), "the types are"),
        (lambda sch: sch.transform_layout("B", "B", lambda i: (i ^ 1,)), "sums of them"),
    ],
)
def test_arguments_of_the_wrong_type_are_refused(call, message):
    with pytest.raises(ScheduleError, match=message):
        call(Schedule(two_stages()))


@pytest.mark.parametrize("option", [{"seed": "a"}, {"callback": 3}])
def test_tune_refuses_a_bad_option_before_it_starts(option):
    with pytest.raises(Error, match=f"{next(iter(option))} must be"):
        sketchtune.tune(matmul(), trials=1, database=None, **option)


def test_specialize_takes_a_map_from_variables():
    a = te.placeholder((n := te.var("n"),), name="A")
    func = te.create_prim_func([a, te.compute((n,), lambda i: a[i], name="B")])
    assert func.specialize({n: 5}) == func.specialize(n=5)


def test_a_scan_axis_runs_in_order_and_a_scalar_may_be_an_array():
    func = sketchtune.parse("""
        def f(a: T.handle, step: T.float32):
            n = T.int64(is_size_var=True)
            A = T.match_buffer(a, (n,))
            for i in T.serial(1, n):
                with T.block("A"):
                    vi = T.axis.scan((1, n), i)
                    A[vi] = A[vi - 1] + step
    """).specialize(n=4)
    for call in (sketchtune.build(func), lambda *args: sketchtune.evaluate(func, *args)):
        call(a := np.ones(4, "float32"), np.array(2, "float32"))
        assert a.tolist() == [1, 3, 5, 7]
    with pytest.raises(ScheduleError, match="may meet"):
        (sch := Schedule(func)).parallel(sch.get_loops("A")[0])


def test_an_extern_parameter_that_is_set_and_then_read_may_take_an_input():
    text = "def f(A: T.Buffer(1), E: T.Buffer(1), F: T.Buffer(1)):\n E[0] = A[0] * 2\n F[0] = E[0] + 1"
    func, a, e = sketchtune.parse(text), te.placeholder((1,), name="A"), te.placeholder((1,), name="E")
    assert te.create_prim_func([a, e, te.extern_primfunc([a, e], func)]) == func
    assert te.create_prim_func([a, *te.extern_primfunc([a], func)]) == func


def test_a_loop_that_steps_back_through_a_buffer_is_not_cut_to_its_length():
    func = sketchtune.parse("""
        def f(N: T.Buffer(1, "int32"), B: T.Buffer(2, "int32"), D: T.Buffer(1, "int32")):
            D[0] = 0
            for k in range(T.min(N[0], 100)):
                B[k - D[0]] = k
                D[0] += 1
    """)
    assert sketchtune.build(func)(np.array([9], "int32"))[1] == 9


def test_measure_accepts_a_narrower_type_only_within_a_stated_tolerance():
    sch = Schedule(matmul(relu=True))
    sch.unsafe_set_dtype("C", 0, "float16")
    assert sketchtune.measure(sch, database=None).error.startswith("mismatch")
    assert sketchtune.measure(sch, database=None, rtol=0.02, atol=0.02).latency > 0


def test_a_module_is_printed_changed_and_built_as_in_the_tutorials():
    @T.ir_module
    class Net:
        @T.prim_func
        def copy(X: T.Buffer((8,), "float32"), Y: T.Buffer((8,), "float32")):
            for i in range(8):
                Y[i] = X[i]

    x = np.arange(8, dtype="float32")
    assert list(sketchtune.build(Net)["copy"](x)) == list(x) and sketchtune.design_space(Net)
    Net["other"] = matmul().with_attr({"global_symbol": "mm", "a": 1, "b": 2}).without_attr("a")
    assert Net.other.name == "mm" and Net.other.attrs == {"b": 2}
    assert {name: sketchtune.parse(Net.script(), name) for name in Net.get_global_vars()} == Net
    assert Schedule(sketchtune.IRModule.from_expr(Net.copy)).mod["main"] == Net.copy
    with pytest.raises(Error, match="pass one of its functions, which are copy, other"):
        sketchtune.build(Net)


def test_a_rule_that_topi_names_leaves_the_block_to_the_default_rules():
    def pool(**attrs):
        x, k = te.placeholder((64, 128)), te.reduce_axis((0, 2))
        return te.create_prim_func([x, te.compute((64, 64), lambda i, j: te.max(x[i, 2 * j + k], k), attrs=attrs)])

    named, plain = map(sketchtune.design_space, (pool(schedule_rule="meta_schedule.pool_max"), pool()))
    assert [sketch.sample(0).func for sketch in named] == [sketch.sample(0).func for sketch in plain]


def test_each_function_of_a_module_keeps_its_own_schedule_and_trace():
    sch = Schedule({"product": matmul(relu=True), "main": two_stages()})
    outer, _ = sch.split(sch.get_loops("C")[0], [None, 7])
    sch.work_on("product")
    assert [sch.get(block).name for block in sch.get_output_blocks("root")] == ["D"]
    sch.reverse_compute_at("D", sch.get_loops("C")[0])
    (product := sch.copy()).trace.apply_to_schedule(replayed := Schedule(matmul(relu=True)))
    sch.compute_at(sch.get_block("B", func_name="main"), outer)
    assert sch.func_working_on == "main" and sch.mod["product"] == replayed.func != product.original
    assert len(sch.mod["main"].root.body) == 1 and len(product.mod["main"].root.body) == 2
    assert_computes(sch, lambda a: a * 2 + 1)
    with pytest.raises(ScheduleError, match="the module has product, main"):
        sch.work_on("other")
