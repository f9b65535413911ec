import numpy as np
import pytest

from harness.onnx_cases import node_by_node, unscheduled
from sketchtune import Error, T, from_onnx, te
from sketchtune.importers.onnx import read_onnx

X = np.float32([-1, 2, -3, 4])


@T.prim_func
def reverse(a: T.handle, b: T.handle):
    n = T.int32()
    A, B = T.match_buffer(a, (n,)), T.match_buffer(b, (n,))
    for i in range(n):
        with T.block("B"):
            vi = T.axis.spatial(n, i)
            B[vi] = A[n - 1 - vi]


@T.prim_func
def spoil(A: T.Buffer((4,)), B: T.Buffer((4,))):
    for i in range(4):
        A[i] = A[i] + 1.0
        B[i] = A[i]


def shift(x, by, *, times=1):
    return te.compute(x.shape, lambda i: x[i] + by[()] * times)


def test_own_operators_are_te_or_tvmscript_in_any_domain(save):
    text = "g (float[4] x) => (float[4] y) { a = my.Shift <times = 3> (x, by) y = my.Reverse (a) }"
    path, operators = save(text, by=np.float32(10)), {"my.Shift": shift, "my.Reverse": reverse}
    assert node_by_node(path, {"x": X}, operators=operators)["y"].tolist() == [34, 27, 32, 29]


def test_an_own_operator_goes_before_ours_but_may_leave_a_node_to_it(save):
    def halve(x, *, alpha):
        return te.compute(x.shape, lambda i: x[i] * 0.5) if alpha == 0.5 else NotImplemented

    path = save("g (float[4] x) => (float[4] y) { a = LeakyRelu <alpha = 0.5> (x) y = LeakyRelu <alpha = 2.0> (a) }")
    assert node_by_node(path, {"x": X}, operators={"LeakyRelu": halve})["y"].tolist() == [-1, 1, -3, 2]
    assert [node.implementation.custom for node in read_onnx(path, operators={"LeakyRelu": halve}).nodes] == [
        True,
        False,
    ]


def test_an_own_operator_may_give_one_tensor_as_two_outputs(save):
    path = save("g (float[4] x) => (float[4] y, float[4] z) { y, z = my.Twice (x) }")
    outputs = node_by_node(path, {"x": X}, operators={"my.Twice": lambda x: [te.compute((4,), lambda i: -x[i])] * 2})
    assert outputs["y"].tolist() == outputs["z"].tolist() == [1, -2, 3, -4]


@pytest.mark.parametrize(
    ("implementation", "expected"),
    [
        (reverse, "takes no attribute 'alpha'"),
        (lambda x, alpha: te.compute((2,), lambda i: x[i]), r"gives float32 \(2,\), not float32 \(4,\)"),
        (lambda x, alpha: te.compute((4,), lambda i: x[i + 1]), r"out of bounds: .* \(node 'LeakyRelu_0'\)"),
        (lambda x, alpha: None, "must return te tensors, not None"),
        (lambda x, alpha: te.placeholder((4,), name="stray"), "reads stray, which is not one of the node's inputs"),
        (lambda x, alpha: te.extern_primfunc([x], spoil), "overwrites an input"),
        (lambda x, y, alpha: x, "your implementation failed: TypeError"),
        ("reverse", "must be a function of te tensors, or a PrimFunc"),
    ],
)
def test_a_faulty_implementation_is_refused(save, implementation, expected):
    path = save("g (float[4] x) => (float[4] y) { y = LeakyRelu <alpha = 0.5> (x) }")
    with pytest.raises(Error, match=expected):
        read_onnx(path, operators={"LeakyRelu": implementation})


def test_an_implementation_that_no_node_uses_gets_a_warning(save):
    with pytest.warns(UserWarning, match="no operator 'relu' for you to implement; it has Relu"):
        read_onnx(save("g (float[4] x) => (float[4] y) { y = Relu (x) }"), operators={"relu": reverse})


@pytest.mark.parametrize("own", [reverse, lambda x: te.compute(x.shape, lambda i: x[x.shape[0] - 1 - i])])
def test_an_own_operator_takes_inputs_with_ranges(save, own):
    path = save("g (float[n] x) => (y) { a = Concat <axis = 0> (x, w) y = my.Reverse(a) }", w=np.float32([9]))
    run = unscheduled(from_onnx(path, {"n": range(1, 9)}, {"my.Reverse": own}))
    assert [run(x=np.float32(x))["y"].tolist() for x in ([1], [1, 2, 3])] == [[9, 1], [9, 3, 2, 1]]


def test_an_own_operator_that_gives_the_upper_end_for_a_range_is_refused(save):
    path = save("g (float[n] x) => (y) { y = Neg(x) }")
    with pytest.raises(Error, match=r"gives float32 \(8,\), not float32 \(n,\)"):
        from_onnx(path, {"n": range(1, 9)}, {"Neg": lambda x: te.compute((8,), lambda i: -x[0])})
