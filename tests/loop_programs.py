"""Programs as plain loops, at sizes that divide nothing."""

import numpy as np


def program(parameters, body):
    """`parameters` is such as "X:5x7 N:5:int32"."""
    fields = [(*each.split(":"), "float32")[:3] for each in parameters.split()]
    listed = ", ".join(f'{n}: T.Buffer(({shape.replace("x", ", ")},), "{dtype}")' for n, shape, dtype in fields)
    return f"def main({listed}):" + body


def inputs_for(func):
    """Small whole numbers, so that the order of a sum does not show."""
    rng = np.random.default_rng(0)
    arrays = {
        each.name: rng.integers(0, 5, each.shape).astype(each.dtype) for each in func.params if each.role != "output"
    }
    if "P" in arrays:  # row pointers that cover all of V
        arrays["P"][:] = 0, *np.sort(rng.integers(0, len(arrays["V"]), len(arrays["P"]) - 2)), len(arrays["V"])
    return list(arrays.values())


PROGRAMS = {
    "product": program(
        "A:33x45 B:45x37 C:33x37",
        """
    for i, j in T.grid(33, 37):
        C[i, j] = 0.0
        for k in range(45):
            C[i, j] += A[i, k] * B[k, j]
""",
    ),
    "product_by_rows": program(
        "A:33x45 B:45x37 C:33x37",
        """
    for i in T.parallel(33):
        for j in range(37):
            C[i, j] = 0.0
        for k, j in T.grid(45, 37):
            C[i, j] += A[i, k] * B[k, j]
        for j in range(37):
            C[i, j] = T.max(C[i, j] - 170.0, 0.0)
""",
    ),
    "product_with_accumulator": program(
        "A:33x45 B:45x37 C:33x37",
        """
    acc = T.alloc_buffer((), "float32")
    for i, j in T.grid(33, 37):
        acc[()] = 0.0
        for k in range(45):
            acc[()] += A[i, k] * B[k, j]
        C[i, j] = acc[()]
""",
    ),
    "product_in_place": program(
        "A:33x45 B:45x37 C:33x37",
        """
    for i, k, j in T.grid(33, 45, 37):
        C[i, j] += A[i, k] * B[k, j]
""",
    ),
    "triangle": program(
        "A:33x45 C:33x33",
        """
    for i in range(33):
        for j in range(33):
            C[i, j] = -1.0
        for j in range(i + 1):
            C[i, j] = 0.0
            for k in range(45):
                C[i, j] += A[i, k] * A[j, k]
""",
    ),
    "softmax": program(
        "X:19x70 Y:19x70",
        """
    s = T.alloc_buffer((), "float32")
    for i in range(19):
        s[()] = T.float32("-inf")
        for j in range(70):
            s[()] = T.max(s[()], X[i, j])
        for j in range(70):
            Y[i, j] = T.exp(X[i, j] - s[()])
        s[()] = 0.0
        for j in range(70):
            s[()] += Y[i, j]
        for j in range(70):
            Y[i, j] = Y[i, j] / s[()]
""",
    ),
    "cumsum": program(
        "X:70x150 Y:70x150",
        """
    for i, j in T.grid(70, 150):
        with T.block("Y"):
            vi, vj = T.axis.spatial(70, i), T.axis.scan(150, j)
            Y[vi, vj] = T.if_then_else(vj > 0, Y[vi, vj - 1], 0.0) + X[vi, vj]
""",
    ),
    "cumsum_with_accumulator": program(
        "X:70x150 Y:70x150",
        """
    for i in range(70):
        acc = T.alloc_buffer((), "float32")
        acc[()] = 0.0
        for j in range(150):
            acc[()] += X[i, j]
            Y[i, j] = acc[()]
""",
    ),
    "cumsum_down_columns": program(
        "X:70x150 Y:70x150",
        """
    for j in range(150):
        Y[0, j] = X[0, j]
    for i in range(1, 70):
        for j in range(150):
            Y[i, j] = Y[i - 1, j] + X[i, j]
""",
    ),
    "long_cumsum": program(
        "X:20011:int32 Y:20011:int32",
        """
    for j in range(20011):
        if j == 0:
            Y[j] = X[j]
        else:
            Y[j] = Y[j - 1] + X[j]
""",
    ),
    "backward_filter": program(
        "X:37x101 Y:37x101",
        """
    for i in range(37):
        Y[i, 100] = X[i, 100]
        Y[i, 99] = X[i, 99]
        for j in range(98, -1, -1):
            Y[i, j] = Y[i, j + 1] - Y[i, j + 2] + X[i, j]
""",
    ),
    "selective_scan": program(
        "U:23x70 A:70x6 B:23x6 Y:23x70",
        """
    H = T.alloc_buffer((70, 6), "float32")
    for d, n in T.grid(70, 6):
        with T.block("zero"):
            vd, vn = T.axis.remap("SS", [d, n])
            H[vd, vn] = 0.0
    for t in range(23):
        for d, n in T.grid(70, 6):
            with T.block("state"):
                vt, vd, vn = T.axis.remap("SSS", [t, d, n])
                H[vd, vn] = T.exp(-A[vd, vn]) * H[vd, vn] + B[vt, vn] * U[vt, vd]
        for d, n in T.grid(70, 6):
            with T.block("out"):
                vt, vd, vn = T.axis.remap("SSR", [t, d, n])
                with T.init():
                    Y[vt, vd] = 0.0
                Y[vt, vd] += H[vd, vn] * B[vt, vn]
""",
    ),
    "top_values": program(
        "X:37x301 Y:37x5",
        """
    v = T.alloc_buffer((), "float32")
    for i in range(37):
        for p in range(5):
            Y[i, p] = T.float32("-inf")
        for j in range(301):
            if X[i, j] * j > Y[i, 4]:
                v[()] = X[i, j] * j
                for p in range(5):
                    old = Y[i, p]
                    Y[i, p] = T.max(old, v[()])
                    v[()] = T.min(old, v[()])
""",
    ),
    "time_steps": program(
        "A:95x99",
        """
    B = T.alloc_buffer((95, 99), "float32")
    for t in range(3):
        for i, j in T.grid(95, 99):
            B[i, j] = A[i, j] + A[(i + 1) % 95, (j + 1) % 99]
        for i, j in T.grid(95, 99):
            A[i, j] = B[i, j] - B[(i + 94) % 95, (j + 98) % 99]
""",
    ),
    "sparse_product": program(
        "P:41:int32 J:300:int32 V:300 B:5x70 C:40x70",
        """
    s = T.alloc_buffer((), "float32")
    for i, j in T.grid(40, 70):
        s[()] = 0.0
        for p in range(P[i], P[i + 1]):
            s[()] += V[p] * B[J[p], j]
        C[i, j] = s[()]
""",
    ),
    "ragged_scan": program(
        "P:41:int32 V:3000 Y:3000",
        """
    s = T.alloc_buffer((), "float32")
    for i in range(40):
        s[()] = 0.0
        for p in range(P[i], P[i + 1]):
            s[()] += V[p]
            Y[p] = s[()]
""",
    ),
    "ragged_softmax": program(
        "P:41:int32 V:3000 Y:3000",
        """
    for i in range(40):
        top = -1e30
        for p in range(P[i], P[i + 1]):
            top = T.max(top, V[p])
        total = 0.0
        for p in range(P[i], P[i + 1]):
            Y[p] = T.exp(V[p] - top)
            total += Y[p]
        for p in range(P[i], P[i + 1]):
            Y[p] = Y[p] / total
""",
    ),
    "collatz": program(
        "X:3x37:int32 Y:3x37:int32",
        """
    for i, j in T.grid(3, 37):
        x = X[i, j] + i + j // 4 + 1
        steps = 0
        while x != 1:
            steps += 1
            if x % 2 == 0:
                x = x // 2
                continue
            x = 3 * x + 1
        Y[i, j] = steps
""",
    ),
    "first_match": program(
        "X:37x301 Y:37:int32",
        """
    for i in range(37):
        Y[i] = -1
        for j in range(300):
            if X[i, j] + X[i, j + 1] * 5 + T.min(j - i * 9, 0) > 23:
                Y[i] = j
                break
""",
    ),
    "nearest": program(
        "X:70x9 C:21x9 Y:70:int32",
        """
    for i in range(70):
        best = 1e30
        at = 0
        for c in range(21):
            d = 0.0
            for k in range(9):
                d += (X[i, k] - C[c, k]) * (X[i, k] - C[c, k])
            if d < best:
                best = d
                at = c
        Y[i] = at
""",
    ),
    "edit_distance": program(
        "A:40:int32 B:300:int32 D:41x301:int32",
        """
    for i, j in T.grid(41, 301):
        if i == 0 or j == 0:
            D[i, j] = i + j
        else:
            D[i, j] = T.min(T.min(D[i - 1, j], D[i, j - 1]) + 1, D[i - 1, j - 1] + (A[i - 1] != B[j - 1]))
""",
    ),
}
