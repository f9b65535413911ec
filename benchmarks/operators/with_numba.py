"""Operators as the loops that a careful user of Numba would write: parallel, with fast math, and fit for vectors."""

import numpy as np
from numba import get_num_threads, njit, prange

from benchmarks.operators.formulas import HEAT_STEPS, SOFTENING
from benchmarks.operators.loops import STATES

THREADS = get_num_threads()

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


@compiled
def spmm(starts, columns, values, dense):
    result = np.empty((len(starts) - 1, dense.shape[1]), np.float32)
    for i in prange(len(result)):
        result[i] = 0
        for p in range(starts[i], starts[i + 1]):
            value, row = values[p], columns[p]
            for j in range(dense.shape[1]):
                result[i, j] += value * dense[row, j]
    return result


@compiled
def topk(x, k):
    top = np.full((len(x), k), np.float32(-1e38))
    for i in prange(len(x)):
        for value in x[i]:
            if value > top[i, k - 1]:
                place = k - 1
                while place > 0 and top[i, place - 1] < value:
                    top[i, place] = top[i, place - 1]
                    place -= 1
                top[i, place] = value
    return top


@compiled
def cumsum(x):
    y = np.empty_like(x)
    for i in prange(len(x)):
        total = np.float32(0)
        for j in range(x.shape[1]):
            total += x[i, j]
            y[i, j] = total
    return y


@compiled
def histogram(x):
    bins = np.zeros((THREADS, 256), np.int32)
    for part in prange(THREADS):
        for value in x[part * len(x) // THREADS : (part + 1) * len(x) // THREADS]:
            bins[part, value] += 1
    total = bins[0]
    for part in range(1, THREADS):
        total = total + bins[part]
    return total


@compiled
def selective_scan(u, dt, a, b, c):
    y = np.empty_like(u)
    for d in prange(u.shape[1]):
        state = np.zeros(STATES, np.float32)
        for t in range(len(u)):
            total = np.float32(0)
            for n in range(STATES):
                state[n] = np.exp(dt[t, d] * a[d, n]) * state[n] + dt[t, d] * b[t, n] * u[t, d]
                total += state[n] * c[t, n]
            y[t, d] = total
    return y
