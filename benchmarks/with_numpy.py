"""The workloads that a NumPy user has a call for."""

import numpy as np


def _softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def blur(image):
    """Of an array, or of a tensor: PyTorch is far slower with a convolution of one channel."""
    across = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) * (1 / 3)
    return (across[:-2] + across[1:-1] + across[2:]) * (1 / 3)


CALLS = {
    "GMM": np.matmul,
    "GEMV": np.matmul,
    "TBG": lambda query, value: query.transpose(0, 2, 1, 3) @ value.transpose(0, 2, 3, 1),
    "NRM": lambda x: np.linalg.norm(x.ravel()),
    "SFM": _softmax,
    "STENCIL": blur,
}
