"""Kernels and models among PyTorch's tensors, threads and operators.

Nothing imports the modules of this package before PyTorch itself is in use.
"""

import sys


def starts_with_a_tensor(args: tuple[object, ...]) -> bool:
    """Whether the first of these that is no number is a tensor of PyTorch's, which is then in use already."""
    for arg in args if (torch := sys.modules.get("torch")) else ():
        if torch and not isinstance(arg, int | float):
            return isinstance(arg, torch.Tensor)
    return False
