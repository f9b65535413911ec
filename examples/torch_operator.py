"""Use a tuned kernel as a PyTorch operator, with a gradient, for any batch up to 256. It needs `pip install torch`."""

import torch

import sketchtune
from sketchtune import te

N, K = 256, 128

m = te.var("m")
X, W = te.placeholder((m, K), name="X"), te.placeholder((K, N), name="W")
k = te.reduce_axis((0, K), name="k")
P = te.compute((m, N), lambda i, j: te.sum(X[i, k] * W[k, j], axis=k), name="P")
Y = te.compute((m, N), lambda i, j: te.max(P[i, j], 0.0), name="Y")
func = te.create_prim_func([X, W, Y]).specialize(m=range(32, 257))
kernel = sketchtune.tune(func, trials=16, database=None, progress=False).kernel


def backward(ctx, gradient):
    x, w, y = ctx.saved_tensors
    gradient = gradient * (y > 0)
    return gradient @ w.T, x.T @ gradient


matmul_relu = kernel.as_torch_op("example::matmul_relu", backward)

torch.manual_seed(0)
x, w = torch.randn(64, K, requires_grad=True), torch.randn(K, N, requires_grad=True)
ours, theirs = matmul_relu(x, w), torch.relu(x @ w)
torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
gradients = [torch.autograd.grad(y.square().mean(), (x, w)) for y in (ours, theirs)]
torch.testing.assert_close(*gradients)
print(torch.library.opcheck(matmul_relu, (x, w)))
