"""Operators that no library has as one call, as formulas beside what their users would otherwise run."""
