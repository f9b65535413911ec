"""What someone who comes from Numba writes either works, or is told its spelling here."""

import math

import numpy as np
import pytest

from sketchtune import Error, ParseError, T, build, parse


def test_len_is_a_buffers_first_size_also_where_that_has_a_range():
    func = parse("""
def f(X: T.Buffer(("n", 2)), Y: T.Buffer(("n",))):
    for i in range(len(X)):
        Y[i] = X[len(X) - 1 - i, len(X.shape) - 1]
""")
    x = np.arange(10, dtype="float32").reshape(5, 2)
    np.testing.assert_array_equal(build(func.specialize(n=range(1, 9)))(x), x[::-1, 1])


@pytest.mark.parametrize(
    ("function", "own"),
    [(math.exp, "exp"), (np.sqrt, "sqrt"), (np.abs, "abs"), (np.int64, "int64"), (int, "int32"), (float, "float32")],
)
def test_a_function_of_pythons_takes_constants_and_names_its_match_for_an_expression(function, own):
    @T.prim_func
    def of_a_constant(Y: T.Buffer((1,))):
        Y[0] = function(4)

    assert build(of_a_constant)()[0] == np.float32(function(4))
    with pytest.raises(ParseError, match=rf"for an expression, use T\.{own}\n"):

        @T.prim_func
        def of_an_element(X: T.Buffer((1,)), Y: T.Buffer((1,))):
            Y[0] = function(X[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def f(X, Y):\n Y[0] = X[0]", "has no shape; make it a T.Buffer"),
        ("def f(Y: T.Buffer(1)):\n Y[0] = 1\n return Y", "write its results to parameters"),
        ("def f(Y: T.Buffer(1)):\n for y in Y: pass", "a loop runs over range, .* not the buffer Y"),
        ("def f(Y: T.Buffer((range(1, 9),))):\n Y[0] = 1", r"such as n = T.int32\(range"),
    ],
)
def test_a_habit_is_told_its_spelling(text, message):
    with pytest.raises(ParseError, match=message):
        parse(text)


def test_a_program_that_is_called_says_how_to_compile_it():
    with pytest.raises(Error, match=r"f is not compiled yet; call what sketchtune\.compile gives"):
        parse("def f(Y: T.Buffer(1)):\n Y[0] = 1")(np.zeros(1, "float32"))
