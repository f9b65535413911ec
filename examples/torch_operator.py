"""Register a tuned kernel as a PyTorch custom operator, with a gradient. It needs `pip install torch`."""

import torch

import sketchtune
from sketchtune import te

M, N, K = 64, 256, 128

X, W = te.placeholder((M, K), name="X"), te.placeholder((K, N), name="W")
k = te.reduce_axis((0, K), name="k")
P = te.compute((M, N), lambda i, j: te.sum(X[i, k] * W[k, j], axis=k), name="P")
Y = te.compute((M, N), lambda i, j: te.max(P[i, j], 0.0), name="Y")
kernel = sketchtune.tune(te.create_prim_func([X, W, Y]), trials=16, database=None, progress=False).kernel


@torch.library.custom_op("example::matmul_relu", mutates_args=(), device_types="cpu")
def matmul_relu(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    # DLPack shares the tensors' memory, but not that of one which autograd follows.
    return kernel(x.detach(), w.detach(), x.new_empty(M, N))


@matmul_relu.register_fake
def result_for_tracing(x, w):
    return x.new_empty(M, N)


def remember(ctx, inputs, output):
    ctx.save_for_backward(*inputs, output)


def backward(ctx, gradient):
    x, w, y = ctx.saved_tensors
    gradient = gradient * (y > 0)
    return gradient @ w.T, x.T @ gradient


matmul_relu.register_autograd(backward, setup_context=remember)

torch.manual_seed(0)
x, w = torch.randn(M, K, requires_grad=True), torch.randn(K, N, requires_grad=True)
ours, theirs = matmul_relu(x, w), torch.relu(x @ w)
torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
gradients = [torch.autograd.grad(y.square().mean(), (x, w)) for y in (ours, theirs)]
torch.testing.assert_close(*gradients)
print(torch.library.opcheck(matmul_relu, (x, w)))
