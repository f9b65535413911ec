"""Put a direct NCHW convolution, in TVMScript, into an ONNX model, and pin a hand-written schedule for it."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import sketchtune
from sketchtune import T, te

NETWORK = """
<ir_version: 10, opset_import: ["": 18]>
network (float[batch, 8, 34, 34] image) => (float[batch, 16, 32, 32] features) {
    filtered = Conv <kernel_shape = [3, 3]> (image, weights)
    features = Relu (filtered)
}
"""


@T.prim_func
def direct(x: T.handle, w: T.handle, y: T.handle):
    batch, channels, height, width, filters = T.int32(), T.int32(), T.int32(), T.int32(), T.int32()
    X = T.match_buffer(x, (batch, channels, height, width))
    W = T.match_buffer(w, (filters, channels, 3, 3))
    Y = T.match_buffer(y, (batch, filters, height - 2, width - 2))
    for n, f, i, j, c, di, dj in T.grid(batch, filters, height - 2, width - 2, channels, 3, 3):
        with T.block("direct"):
            vn, vf, vi, vj, vc, vdi, vdj = T.axis.remap("SSSSRRR", [n, f, i, j, c, di, dj])
            with T.init():
                Y[vn, vf, vi, vj] = T.float32(0)
            Y[vn, vf, vi, vj] += X[vn, vc, vi + vdi, vj + vdj] * W[vf, vc, vdi, vdj]


def conv(x, weights, bias=None, **attributes):
    if bias is not None or attributes != {"kernel_shape": (3, 3)}:
        return NotImplemented  # the built-in Conv takes this node
    return te.extern_primfunc([x, weights], direct)


def by_hand(func):
    sch = sketchtune.Schedule(func)
    _, f, i, j, c, di, dj = sch.get_loops("direct")
    f_outer, f_inner = sch.split(f, [None, 4])
    sch.reorder(f_outer, i, c, di, dj, f_inner, j)
    sch.parallel(f_outer)
    sch.unroll(f_inner)
    sch.vectorize(j)
    sch.decompose_reduction("direct", c)
    return sch


rng = np.random.default_rng(0)
inputs = {"image": rng.standard_normal((1, 8, 34, 34), np.float32)}
network = onnx.parser.parse_model(NETWORK)
network.graph.initializer.append(
    onnx.numpy_helper.from_array(rng.standard_normal((16, 8, 3, 3), np.float32), "weights")
)

with tempfile.TemporaryDirectory() as folder, sketchtune.Database(Path(folder) / "tuning.db") as database:
    onnx.save(network, path := Path(folder) / "network.onnx")
    model = sketchtune.from_onnx(path, shapes={"image": (1, 8, 34, 34)}, operators={"Conv": conv})

    workload = model.workloads[0]  # `workload.func.script()` shows the loops to schedule
    record = sketchtune.measure(by_hand(workload.func), database=database)
    database.pin(record)  # it stays the best, whatever tuning finds

    compiled = model.compile(database=database)  # with a warning, since the Relu has no record
    (expected,) = ReferenceEvaluator(network).run(None, inputs)
    np.testing.assert_allclose(compiled(inputs)["features"], expected, atol=1e-4)
    for layer in compiled.profile(inputs):
        print(f"{' '.join(layer.operators)} on its {layer.origin}: {layer.latency * 1e6:.0f} us")
