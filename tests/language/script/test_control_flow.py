"""`while`, `break`, `continue` and names that change mean what they do in Python."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest

from sketchtune import ParseError, Target, build, evaluate, parse

HEAD = 'def f(n: T.int32, A: T.Buffer(12), I: T.Buffer(12, "int32"), B: T.Buffer(12)):\n '

PROGRAMS = {
    "an accumulator": "acc = 0.0\nfor i in range(12):\n acc += A[i]\n B[i] = acc",
    "an integer that becomes a float": "acc = 0\nfor i in range(12):\n acc += A[i] / 4\nB[0] = acc",
    "a counter that indexes": "k = 0\nfor i in range(12):\n if A[i] > 0:\n  B[k] = A[i]\n  k += 1",
    "a copy keeps its value": "x = 1\nfor i in range(3):\n old = x\n if I[i] > 0:\n  x += 2\n B[i] = old * 10 + x",
    "a copy changes alone": "x = 1\nfor i in range(2):\n x += 1\ny = x\nfor i in range(2):\n y += 1\nB[0] = x * 10 + y",
    "a name from both branches": "for i in range(12):\n if A[i] > 0:\n  x = A[i]\n else:\n  x = -1\n B[i] = x",
    "a constant that is tested": "on = False\nfor i in range(12):\n if on:\n  B[i] = 1\n if A[i] > 2:\n  on = True",
    "a bound that changes": "k = 3\nfor r in range(2):\n for i in range(k):\n  k += 1\nB[0] = k",
    "a parameter": "while n > 0:\n n -= 1\n B[n] = n + 1",
    "a loop's counter": "for i in range(12):\n j = i\n while i > 1:\n  i //= 2\n  B[j] += 1",
    "gcd": "for i in range(12):\n a, b = I[i] * 6 + 60, 42\n while b:\n  a, b = b, a % b\n B[i] = a",
    "a sort": (
        "for i in range(12):\n B[i] = A[i]\n p = i\n while p > 0 and B[p - 1] > B[p]:\n"
        "  B[p - 1], B[p] = B[p], B[p - 1]\n  p -= 1"
    ),
    "a swap at a loaded place": "for i in range(12):\n j = I[i] % 12\n I[i], I[j] = I[j] + 1, I[i]\n B[i] = I[i]",
    "a target that an earlier one moves": "k = 0\nfor i in range(9):\n old = k\n k, B[old] = k + 1, A[i]",
    "a counter after each search": "for i in range(3):\n for j in range(12):\n  if A[j] > i:\n   break\n B[i] = j",
    "floats to convergence": "x = A[0] * A[0] + 9\nwhile x > 1:\n x /= 2\nB[0] = x",
    "a sum in a while": "k = 0\ns = 0.0\nwhile k < n * 300:\n s += A[k % 12]\n k += 1\nB[0] = s",
    "a false condition on an index": "for i in range(4):\n while i > 5 - n and i < 2:\n  B[i] += 1\n  break",
    "a search": "for i in range(12):\n if A[i] > 2:\n  break\nB[0] = i",
    "a break before the end of a buffer": "for i in range(n * 1000):\n if i == 11:\n  break\n B[i + 1] = A[i]",
    "an inner break": "for i in range(4):\n for j in range(9):\n  B[i] += 1\n  if j > i:\n   break\n B[i] *= 2",
    "a name as counter": "i = 7\nfor i in range(n - 3):\n B[i] = 1\nB[11] = i\nfor i in range(2):\n B[i] += 1",
    "changed at two depths": "x = 1\nfor i in range(3):\n x += 1\n for j in range(2):\n  x *= 2\nB[0] = x",
    "while True": "k = 0\nwhile True:\n k += 1\n if k % 2:\n  continue\n if k > n:\n  break\n B[k] = k",
    "a continue": "for i in range(12):\n if A[i] < 0:\n  continue\n B[i] = A[i]",
    "nested jumps": (
        "for i in range(12):\n if A[i] > -2:\n  if I[i] < 0:\n   continue\n  B[i] = 2\n"
        "  if I[i] > 3:\n   break\n B[i] += 1"
    ),
    "dead code": "for i in range(12):\n B[i] = 1\n continue\n B[i] = 2",
}


def program(body, head=HEAD):
    return head + body.replace("\n", "\n ")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_what_python_does(name):
    func, names = parse(text := program(PROGRAMS[name])), {"T": SimpleNamespace(int32=0, Buffer=lambda *_: 0)}
    exec(text, names)
    assert parse(func.script()) == func and parse(func.script()).script() == func.script()
    runs = lambda *arrays: evaluate(func, *arrays), build(func), build(func, Target("cuda", arch="sm_80")).emulate
    for seed in range(3):
        rng = np.random.default_rng(seed)
        inputs = 3 + 2 * seed, rng.integers(-4, 5, 12).astype("float32"), rng.integers(-4, 5, 12, "int32")
        names["f"](*deepcopy(inputs), expected := np.zeros(12, "float32"))
        for run in runs:
            run(*deepcopy(inputs), actual := np.zeros(12, "float32"))
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("first", "element", "dtype"),
    [
        ("0.0", "float32", "float32"),
        ("0.0", "float64", "float64"),
        ("0.0", "float16", "float32"),
        ("0", "float32", "float32"),
        ("0", "uint8", "int64"),
        ("0", "uint64", "uint64"),
        ("T.int32(0)", "uint8", "int32"),
        ("X[0]", "int16", "int16"),
    ],
)
def test_a_variable_has_the_type_of_what_is_added_to_it(first, element, dtype):
    head = f'def f(X: T.Buffer(4, "{element}"), Y: T.Buffer(1)):\n '
    func = parse(program(f"s = {first}\nfor i in range(4):\n s += X[i]\nY[0] = s", head))
    assert [buffer.dtype for buffer in func.root.allocs] == [dtype]


def test_python_floats_alone_have_the_precision_of_the_parameters():
    func = parse(program("s = 0.0\nfor i in range(3):\n s += 0.1\nY[0] = s", 'def f(Y: T.Buffer(1, "float64")):\n '))
    assert evaluate(func)[0] == 0.1 + 0.1 + 0.1


def test_an_accumulator_is_the_same_program_as_its_buffer():
    loops = "for i in range(3):\n {0} = 0.0\n for j in range(4):\n  {0} += A[i * 4 + j]\n B[i] = {0}"
    assert parse(program(loops.format("s"))) == parse(program("s = T.alloc_buffer(())\n" + loops.format("s[()]")))


def test_a_while_is_printed_as_one():
    assert "    while B[0] < A[0]:\n" in parse(program("while B[0] < A[0]:\n B[0] += 1")).script()


def test_independent_rows_around_a_while_run_in_parallel():
    body = "for i in T.parallel(9999):\n x, k = X[i], 0\n while x > 1:\n  x //= 2\n  k += 1\n Y[i] = k"
    func = parse(program(body, 'def f(X: T.Buffer(9999, "int32"), Y: T.Buffer(9999, "int32")):\n '))
    kernel, x = build(func, Target("cpu", cores=2)), np.arange(1, 10000, dtype="int32")
    assert "sketchtune_parallel" in kernel.source
    np.testing.assert_array_equal(kernel(x), np.log2(x).astype("int32"))


@pytest.mark.parametrize("statement", ["if A[i] > 0:\n   last = A[i]", "for last in range(I[i]):\n   B[0] = 1"])
def test_a_name_that_an_iteration_may_not_assign_needs_a_value_first(statement):
    with pytest.raises(ParseError, match="last is used after this statement, which may not assign it"):
        parse(f"{HEAD}for i in range(12):\n  {statement}\n  B[i] = last")
