"""Kernels among PyTorch's tensors, threads and operators. Nothing imports this before PyTorch itself is in use."""
