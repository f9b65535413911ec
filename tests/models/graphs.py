"""Small models in ONNX's text syntax, with random weights, and what onnx's own evaluator makes of them."""

import numpy as np
import onnx

import sketchtune
from harness.onnx_cases import by_reference
from sketchtune.builder import VERSION
from sketchtune.database.record import Trial
from sketchtune.ir.sizes import size_of, value_at


def save_model(folder, text, opset=18, **weights):
    """Write a model given in ONNX's text syntax, with arrays as its weights, and return its path."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "my": 1, "com.microsoft": 1]> {text}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


class Built:
    def __init__(self, folder, text, operators=None, shapes=None, state=None, **weights):
        """A weight is an array, or the shape of random floats."""
        rng = np.random.default_rng(0)
        for name, given in weights.items():
            if isinstance(given, tuple):
                weights[name] = np.float32(rng.standard_normal(given) / np.sqrt(np.prod(given[1:])))
        self.path = save_model(folder, text, 17, **weights)
        self.state, self.model = state, sketchtune.from_onnx(self.path, shapes, operators, state=state)
        self.operators = [[node.operator for node in w.layers[0].nodes] for w in self.model.workloads]

    def inputs(self, seed=0, **sizes):
        """Random inputs. A size with a range is given by its name."""
        rng, inputs = np.random.default_rng(seed), {}
        for name, kind in self.model.inputs.items():
            extents = list(map(size_of, kind.shape))
            shape = [value_at(extent, {size: sizes[size.name] for size in extent.vars}) for extent in extents]
            values = rng.standard_normal(shape) if "float" in kind.dtype else rng.integers(2, size=shape)
            inputs[name] = values.astype(kind.dtype)
        return inputs

    def check(self, run, seed=0, **sizes):
        found, expected = run(inputs := self.inputs(seed, **sizes)), by_reference(self.path, inputs).values()
        assert list(found) == list(self.model.outputs)
        for actual, wanted in zip(found.values(), expected):
            np.testing.assert_allclose(actual, wanted, atol=1e-4, rtol=1e-4, strict=True)


def in_float16(built):
    """The same model, with float16 wherever it has float32."""
    model, single, half = onnx.load(built.path), onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    for tensor in (each for each in model.graph.initializer if each.data_type == single):
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.float16(onnx.numpy_helper.to_array(tensor)), tensor.name))
    for kind in (value.type.tensor_type for value in (*model.graph.input, *model.graph.output)):
        kind.elem_type = half if kind.elem_type == single else kind.elem_type
    for target in (node.attribute[0] for node in model.graph.node if node.op_type == "Cast"):
        target.i = half if target.i == single else target.i
    onnx.save(model, path := built.path.with_name("half.onnx"))
    return sketchtune.from_onnx(path)


def residual(folder, channels=4, side=8, batch=1):
    """ResNet's stem, one of its blocks, and its head."""
    text = f"""g (float[{batch}, 3, {4 * side}, {4 * side}] x) => (float[{batch}, 10] y) {{
        a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, stem, bias)
        b = Relu(a)
        c = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
        d = Conv <pads = [1, 1, 1, 1]> (c, first, bias)
        e = Relu(d)
        f = Conv <pads = [1, 1, 1, 1]> (e, second, bias)
        g = Add(f, c)
        h = Relu(g)
        i = GlobalAveragePool(h)
        j = Flatten(i)
        y = Gemm <transB = 1> (j, head)
    }}"""
    square = channels, channels, 3, 3
    return Built(
        folder, text, stem=(channels, 3, 3, 3), bias=(channels,), first=square, second=square, head=(10, channels)
    )


def encoder(folder, length=8, heads=2, size=8, batch=1):
    """BERT's embedding and one layer, with a layer norm and a GELU spelt out as older exporters do."""
    width = heads * size
    projections = "".join(
        f"{n}0 = MatMul(x, w{n})  {n}1 = Add(bias, {n}0)  {n}2 = Reshape({n}1, apart)\n"
        f"{n} = Transpose <perm = {p}> ({n}2)\n"
        for n, p in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""g (int64[{batch}, {length}] ids, int64[{batch}, 1, 1, {length}] mask) => (float[b, n, w] y) {{
        x = Gather(table, ids)
        {projections}
        hidden = Cast <to = 1> (mask)  low = Mul(hidden, far)
        s0 = MatMul(q, k)  s1 = Div(s0, two)  s2 = Add(s1, low)  p = Softmax(s2)  m0 = MatMul(p, v)
        m1 = Transpose <perm = [0, 2, 1, 3]> (m0)  m = Reshape(m1, together)
        o = MatMul(m, wo)  r = Add(o, x)
        mean = ReduceMean <axes = [-1]> (r)  c = Sub(r, mean)  squares = Pow(c, two)
        variance = ReduceMean <axes = [-1]> (squares)  n0 = Add(variance, one)  n1 = Sqrt(n0)  n = Div(c, n1)
        u0 = MatMul(n, up)  u = Add(u0, bias)  u1 = Div(u, two)  u2 = Erf(u1)  u3 = Add(u2, one)  y = Mul(u, u3)
    }}"""
    weights = dict.fromkeys(("wq", "wk", "wv", "wo", "up"), (width, width)) | {"table": (5, width), "bias": (width,)}
    shapes = {"apart": [batch, length, heads, size], "together": [batch, length, width]}
    return Built(folder, text, **weights, **shapes, one=np.float32(1), two=np.float32(2), far=np.float32(-1e4))


def attention(folder, longest=40):
    """Embeddings, attention and a strided slice, for a range of batches and of lengths."""
    text = """g (int64[batch, length] ids, float[batch, length] mask) => (float[] y, float[] halved) {
        x = Gather(table, ids)  q = MatMul(x, w)  k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(q, k)
        low = Unsqueeze(mask, one)  masked = Add(s, low)  p = Softmax(masked)  m = MatMul(p, x)  y = MatMul(m, w)
        halved = Slice(y, zero, end, one, two)
    }"""
    shapes = {"batch": range(1, 5), "length": range(1, longest + 1)}
    return Built(folder, text, shapes=shapes, table=(5, 16), w=(16, 16), zero=[0], one=[1], two=[2], end=[1 << 30])


def on_sampled_schedules(model):
    """Compile a model on a sample of each workload's first sketch, which packs weights and is quicker than a guess."""
    with sketchtune.Database(None) as database:
        for workload in model.workloads:
            trace = sketchtune.design_space(workload.func)[0].sample(0).trace
            database.add(workload.func, "cpu", [Trial(trace, 1.0, codegen=VERSION)])
        return model.compile(database=database, strict=True)
