import pickle
from dataclasses import replace

import numpy as np
import pytest

from sketchtune import workloads
from sketchtune.errors import Error
from sketchtune.language import te
from sketchtune.language.func import parse
from sketchtune.runtime import arguments
from sketchtune.verify.evaluate import evaluate

PROGRAM = """
def f(A: T.Buffer((8, 9), "float32"), B: T.Buffer((9,), "float32"), C: T.Buffer((4,), "float32")):
    for i, k in T.grid(4, 3):
        with T.block("C"):
            vi, vk = T.axis.remap("SR", [i, k])
            T.where(i + k < 5)
            with T.init():
                C[vi] = 0.0
            C[vi] += A[vi + vk, 1] * B[vk]
"""


def test_keys_never_change():
    assert workloads.get("GMM").key == "86218b08ac9db7b4a0f071e9361b239fcc59cfb4c3eab8880248a8a5cb9e50e5"
    assert workloads.get("T2D").key == "34b3617656b94ce0eccbcd6db6c5367104f352547fea65144ea6fc9721755581"
    assert parse(PROGRAM).key == "17d2662606dbf628d16de7f6858bf797dcc5c384c5bfe78550989e3b5a1ae3b4"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("C", "Z"),
        ("vk", "r"),
        ("def f", "def g"),
        ("vi + vk", "vk + vi"),
        ("i + k < 5", "5 > k + i"),
        ("T.block", "tir.sblock"),
        ("    for", '    T.func_attr({"tir.noalias": True, "global_symbol": "f"})\n    for'),
        ("T.where", "T.reads(A[vi + vk, 1], C[vi], B[vk]); T.where"),
    ],
)
def test_the_key_is_blind_to_names_dialect_and_term_order(old, new):
    assert {parse(PROGRAM.replace(old, new))} == {parse(PROGRAM)}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("float32", "float64"),
        ("(9,)", "(10,)"),
        ("(9,),", '(9,), scope="shared", dtype='),
        ("0.0", "-0.0"),
        ("SR", "SS"),
        ("< 5", "<= 5"),
        ("B[vk]", "B[vi]"),
        ("+=", "-="),
        ("T.where", "T.block_attr({'a': 1}); T.where"),
        ("T.where", "T.reads(B[vk], A[vi + vk, 1]); T.where"),
        ("    for", '    T.func_attr({"layout_free_buffers": [1]})\n    for'),
    ],
)
def test_the_key_sees_everything_else(old, new):
    assert parse(PROGRAM.replace(old, new)) != parse(PROGRAM)


def test_a_pickle_keeps_names_that_python_cannot_spell():
    a = te.placeholder(3, name="input.1")
    func = replace(te.create_prim_func([a, te.compute(3, lambda i: -a[i], "class")]), name="my model")
    copy = pickle.loads(pickle.dumps(func))
    assert (copy, copy.name, copy.params) == (func, func.name, func.params)


def test_with_attr_copies_json_data_and_refuses_the_rest():
    func, marked = workloads.get("GMM"), [np.int64(1)]
    changed = func.with_attr("layout_free_buffers", marked)
    marked.append(0)
    assert (changed.attrs, func.attrs) == ({"layout_free_buffers": [1]}, {})
    assert func.with_attr("tir.noalias", True) == func
    marked.append(marked)
    for value in (object(), float("nan"), {1: 2}, marked):
        with pytest.raises(Error, match="attribute 'key' is not JSON"):
            func.with_attr("key", value)


SYMBOLIC = """
def f(a: T.handle, b: T.handle, m: T.int32, alpha: T.float32):
    n = T.int32()
    A = T.match_buffer(a, (m, n))
    B = T.match_buffer(b, (m,))
    for i, k in T.grid(m, n):
        with T.block("B"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                B[vi] = T.Cast("float32", n)
            B[vi] += A.data[vi * n + vk] * alpha
    for i in range(m):
        for j in range(i):
            B[i] += 1.0
"""


@pytest.mark.parametrize("n", [0, 1, 5])
def test_specialize_fixes_sizes_and_scalars_one_at_a_time(n):
    func = parse(SYMBOLIC)
    assert parse(func.script()) == func != func.specialize(m=3)
    a = np.arange(3 * n, dtype="float32").reshape(3, n)
    result = evaluate(func.specialize(m=3).specialize(n=n, alpha=2), a)
    np.testing.assert_array_equal(result, n + 2 * a.sum(1) + np.arange(3))


def test_a_signature_may_use_a_size_that_the_body_declares():
    func = parse('def f(A: T.Buffer(("n", n + 1))):\n n = T.int32()\n A[n - 1, n] = 1')
    assert evaluate(func.specialize(n=1)).tolist() == [[0, 1]]


@pytest.mark.parametrize(("values", "message"), [({"k": 1}, "it has m, n, alpha"), ({"n": -1}, "whole number")])
def test_specialize_refuses_unknown_names_and_bad_sizes(values, message):
    with pytest.raises(Error, match=message):
        parse(SYMBOLIC).specialize(**values)


def test_arguments_bind_by_position_or_name_with_outputs_optional():
    text = "def f(O: T.Buffer(1), A: T.Buffer(1), U: T.Buffer(1)):\n O[0] = A[0]\n U[0] += O[0]"
    params = parse(text).params
    assert [param.role for param in params] == ["output", "input", "inplace"]
    assert arguments.bind(params, "oau", {}) == arguments.bind(params, "au", {"O": "o"}) == ["o", "a", "u"]
    assert arguments.bind(params, "au", {}) == arguments.bind(params, "u", {"A": "a"}) == [None, "a", "u"]
    with pytest.raises(Error, match=r"expected 3 arguments \(O, A, U\), or 2 without the outputs \(A, U\), but got 1"):
        arguments.bind(params, "a", {})
    with pytest.raises(Error, match="U must be passed, since the program uses what is there before"):
        arguments.bind(params, "a", {})
    with pytest.raises(Error, match="no parameter named Z"):
        arguments.bind(params, "au", {"Z": 1})
