"""Operators as the loops that a careful user of Numba would write: parallel, with fast math, and fit for vectors."""

import numpy as np
from numba import njit, prange

from benchmarks.operators.formulas import HEAT_STEPS, SOFTENING

compiled = njit(parallel=True, fastmath=True, error_model="numpy")


@compiled
def nbody(place, mass):
    xs, ys, zs = place[:, 0].copy(), place[:, 1].copy(), place[:, 2].copy()
    acceleration = np.empty_like(place)
    for i in prange(mass.size):
        ax = ay = az = np.float32(0)
        for j in range(mass.size):
            dx, dy, dz = xs[j] - xs[i], ys[j] - ys[i], zs[j] - zs[i]
            inverse = np.float32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + np.float32(SOFTENING))
            pull = mass[j] * inverse * inverse * inverse
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        acceleration[i, 0], acceleration[i, 1], acceleration[i, 2] = ax, ay, az
    return acceleration


@compiled
def heat3d(grid, even, odd):
    """The steps write to `even` and `odd` in turn, which hold the border already."""
    side, old = len(grid), grid
    for step in range(HEAT_STEPS):
        new = odd if step % 2 else even
        for i in prange(1, side - 1):
            for j in range(1, side - 1):
                for k in range(side - 2):  # from 0, since an index that may be negative keeps the loop scalar
                    across = old[i - 1, j, k + 1] + old[i + 1, j, k + 1] + old[i, j - 1, k + 1] + old[i, j + 1, k + 1]
                    new[i, j, k + 1] = 0.4 * old[i, j, k + 1] + 0.1 * (across + old[i, j, k] + old[i, j, k + 2])
        old = new
    return old


@compiled
def minplus(a, b):
    c = np.full((a.shape[0], b.shape[1]), np.float32(1e38))  # fast math assumes that nothing is infinite
    for i in prange(a.shape[0]):
        for k in range(b.shape[0]):
            first_leg = a[i, k]
            for j in range(b.shape[1]):
                c[i, j] = min(c[i, j], first_leg + b[k, j])
    return c


@compiled
def bmm4(a, b):
    c = np.empty_like(a)
    for n in prange(len(a)):
        for i in range(4):
            for j in range(4):
                first_half = a[n, i, 0] * b[n, 0, j] + a[n, i, 1] * b[n, 1, j]
                c[n, i, j] = first_half + a[n, i, 2] * b[n, 2, j] + a[n, i, 3] * b[n, 3, j]
    return c
