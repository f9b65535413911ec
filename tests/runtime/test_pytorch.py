"""Kernels on PyTorch's tensors and threads, and as its operators."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import sketchtune
from sketchtune import Error, te


def built(text):
    return sketchtune.build(sketchtune.parse(text))


def scaled(dtype="float32", rows=range(1, 65)):
    n, scale = te.var("n"), te.var("scale", "float32")
    a, b = (te.placeholder((n, 4), dtype, name) for name in "AB")
    c = te.compute((n, 4), lambda i, j: (a[i, j] * b[i, j] * scale).astype(dtype), "C")
    return sketchtune.build(te.create_prim_func([a, b, scale, c]).specialize(n=rows))


def scaled_backward():
    n, scale = te.var("n"), te.var("scale", "float32")
    a, b, g = (te.placeholder((n, 4), name=name) for name in "ABG")
    da, db = (te.compute((n, 4), lambda i, j, x=x: g[i, j] * x[i, j] * scale, f"d{x.name}") for x in (b, a))
    return sketchtune.build(te.create_prim_func([a, b, scale, g, da, db]).specialize(n=range(1, 65)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64"])
@pytest.mark.parametrize("rows", [5, range(1, 65)], ids=["fixed", "ranged"])
def test_tensors_give_tensors_on_a_first_call_and_on_later_ones(dtype, rows):
    kernel = scaled(dtype, rows)
    for count in [5] * 3 if rows == 5 else (5, 9, 5, 9):
        a, b = torch.randint(-4, 5, (2, count, 4)).to(getattr(torch, dtype))
        torch.testing.assert_close(kernel(a, b, 2), a * b * 2)
        out = torch.empty_like(a)
        assert kernel(a, b, 3.0, out) is out
        torch.testing.assert_close(out, a * b * 3)
        torch.testing.assert_close(kernel(A=a, B=b, scale=1), a * b)


def test_a_call_like_an_earlier_one_is_still_checked():
    kernel, (a, b) = scaled(), torch.randn(2, 4, 4)
    for _ in range(2):
        kernel(a, b, 1), kernel(a, b, 1, torch.empty(4, 4))
    torch.testing.assert_close(kernel(a.T, b, 1), a.T * b)
    for wrong, message in [
        ((a, b, 1, a), "overlaps"),
        ((a._neg_view(), b, 1), "negative bit"),
        ((a.clone().requires_grad_(), b, 1), "A requires a gradient.*detach"),
        ((a.to_sparse(), b, 1), "cannot be shared"),
        ((a.to("meta"), b, 1), "argument A"),
        ((a.double(), b, 1), "float64"),
        ((a, b[:3], 1), "n is 4"),
        ((a, 7, 1), "argument B"),
    ]:
        with pytest.raises(Error, match=message):
            kernel(*wrong)


def test_a_bad_index_is_an_error_on_every_call_and_unwritten_elements_are_zero():
    kernel = built("""
def main(X: T.Buffer(4, "float32"), I: T.Buffer(2, "int64"), Y: T.Buffer(4, "float32")):
    for i in range(2):
        Y[i] = X[I[i]]
""")
    for _ in range(3):
        assert kernel(torch.arange(4.0), torch.tensor([3, 1])).tolist() == [3, 1, 0, 0]
        with pytest.raises(Error, match="out of bounds"):
            kernel(torch.arange(4.0), torch.tensor([4, 1]))


def test_arrays_still_give_arrays():
    assert type(scaled()(np.ones((2, 4), "float32"), torch.ones(2, 4), 1)) is np.ndarray


THREADS = """
import os, threading, numpy as np, torch, sketchtune
kernel = sketchtune.build(sketchtune.parse('''
def main(A: T.Buffer((64, 4096), "float32"), B: T.Buffer((64, 4096), "float32")):
    for i in T.parallel(64):
        for j in range(4096):
            B[i, j] = T.exp(A[i, j])
'''))
a = torch.randn(64, 4096)

torch.set_num_threads(2)
a.exp()
before = set(os.listdir("/proc/self/task"))
torch.testing.assert_close(kernel(a), a.exp())
assert set(os.listdir("/proc/self/task")) == before, "a second pool was started"
if not (child := os.fork()):
    os._exit(int(not np.allclose(kernel(a.numpy()), np.exp(a.numpy()), rtol=1e-5)))
assert os.waitpid(child, 0)[1] == 0
torch.set_num_threads(1)
counts = []
def count_threads():
    kernel(a)
    counts.append(len(set(os.listdir("/proc/self/task")) - before))
(thread := threading.Thread(target=count_threads)).start()
thread.join()
assert counts == [1], "one thread was allowed, and more were started"
"""


def test_kernels_run_on_pytorchs_threads_as_far_as_it_allows_and_a_fork_gets_its_own():
    subprocess.run([sys.executable, "-W", "ignore", "-c", THREADS], check=True, timeout=100)


class TestOperator:
    @pytest.fixture(autouse=True)
    def afresh(self):
        torch.compiler.reset()

    def test_it_has_gradients_from_a_kernel_and_passes_pytorchs_checks(self):
        operator = scaled().as_torch_op("tests::scaled", scaled_backward())
        a, b = (torch.randn(5, 4, requires_grad=True) for _ in range(2))
        ours, theirs = (torch.autograd.grad(y.sum(), (a, b)) for y in (operator(a, b, 2.0), a * b * 2))
        torch.testing.assert_close(ours, theirs)
        torch.library.opcheck(torch.ops.tests.scaled.default, (a, b, 2.0))

    def test_it_is_traced_once_for_all_sizes_with_a_backward_in_pytorch(self):
        def backward(ctx, gradient):
            (a, b, _), (scale,) = ctx.saved_tensors, ctx.scalars
            return gradient * b * scale, gradient * a * scale, None

        operator = scaled().as_torch_op("traced", backward)
        fast = torch.compile(
            lambda a: operator(a, a.sin(), 3.0).sum(), backend="aot_eager", dynamic=True, fullgraph=True
        )
        for rows, stance in (5, "default"), (9, "fail_on_recompile"):
            a = torch.randn(rows, 4, requires_grad=True)
            with torch.compiler.set_stance(stance):
                ours, theirs = (torch.autograd.grad(y, a) for y in (fast(a), (a * a.sin() * 3).sum()))
            torch.testing.assert_close(ours, theirs)

    def test_it_updates_in_place_with_bound_weights_and_sizes_as_numbers(self):
        kernel = built("""
def main(W: T.Buffer(8, "float32"), S: T.Buffer(8, "float32"), y: T.handle):
    n = T.int32(range(1, 9))
    Y = T.match_buffer(y, (2 * n,), "float32")
    for i in range(8):
        S[i] = S[i] + W[i]
    for i in range(2 * n):
        Y[i] = S[i // 2]
""")
        operator = kernel.bind(W=np.arange(8, dtype="float32")).as_torch_op("tests::update")
        state = torch.ones(8)
        assert torch.compile(operator, backend="aot_eager", fullgraph=True)(state, 2).tolist() == [1, 1, 2, 2]
        assert state.tolist() == list(range(1, 9))
        with pytest.raises(Error, match="in place"):
            kernel.as_torch_op("tests::refused", lambda ctx, gradient: None)

    @pytest.mark.parametrize(
        ("name", "backward", "message"),
        [("a b", None, "cannot name"), ("x", 3, "backward must be"), ("x", "kernel", "must take its 3 arguments")],
    )
    def test_what_does_not_fit_is_refused(self, name, backward, message):
        with pytest.raises(Error, match=message):
            scaled().as_torch_op(name, scaled() if backward == "kernel" else backward)


@pytest.mark.gpu
def test_cuda_tensors_run_on_pytorchs_current_stream():
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that is built for CUDA")
    func = sketchtune.workloads.get("GMM", m=range(1, 65), n=64, k=64)
    with pytest.warns(UserWarning):
        kernel = sketchtune.compile(func, target="cuda", database=None)
    x, y = torch.zeros(1, 33, 64, device="cuda"), torch.ones(1, 64, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # On any other stream the kernel would run before the next line does.
        x.fill_(1)
        assert (kernel(x, y) == 64).all()


def test_a_program_takes_its_shapes_and_types_from_tensors():
    a, b = torch.ones(2, 3, dtype=torch.bfloat16), torch.ones(3, 4, dtype=torch.bfloat16)
    torch.testing.assert_close(sketchtune.build(sketchtune.workloads.einsum("ik,kj->ij", a, b))(a, b), a @ b)
    assert te.placeholder(a.shape, torch.int64).dtype == "int64"
    with pytest.raises(Error, match="unknown dtype 'complex64'"):
        te.placeholder(a.shape, torch.complex64)


def test_a_backward_that_is_not_compiled_is_refused_at_once():
    with pytest.raises(Error, match="backward must be a kernel, and main is not compiled yet"):
        (kernel := scaled()).as_torch_op("tests::uncompiled", kernel.func)
