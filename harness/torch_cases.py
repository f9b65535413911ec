"""Running the samples of PyTorch's own operator tests, its OpInfos, through `torch.compile` and beside eager mode."""

import logging
import re
import warnings
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import sketchtune
from sketchtune.builder import VERSION
from sketchtune.database.record import Trial
from sketchtune.importers.torch.aten import TRANSLATIONS
from sketchtune.importers.torch.backend import compile_graph
from sketchtune.importers.torch.decompositions import DECOMPOSITIONS

# As a share of a result's largest finite magnitude. A half float is rounded at other steps than in eager mode.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
EAGER_ERRORS = 2  # Our greatest error may be so many times eager mode's, where both are beyond the tolerance.


class Unscheduled(sketchtune.Database):
    """Has a record of the empty schedule for every program, which costs far less than choosing one."""

    def __init__(self):
        super().__init__(None)

    def in_order_of_merit(self, func, target):
        return self.add(func, target, [Trial(sketchtune.Trace(), 1.0, codegen=VERSION)])


def compiled(function, database=None, **settings):
    """Compile with guessed kernels, or with those of a database. A part that cannot be compiled is an error."""
    options = {"database": database, "strict": database is not None}
    return torch.compile(function, backend=compile_graph, options=options, **settings)


@contextmanager
def recorded_plans():
    """Collect the plan of each graph that is compiled. It is an error if the backend warns that it has given up."""
    plans, complaints, log = [], [], logging.getLogger("sketchtune.importers.torch")

    class Collector(logging.Handler):
        def emit(self, record):
            plans.extend([record.plan] if hasattr(record, "plan") else [])
            complaints.extend([record.getMessage()] if record.levelno >= logging.WARNING else [])

    level, collector = log.level, Collector()
    log.setLevel(logging.INFO)
    log.addHandler(collector)
    try:
        yield plans
    finally:
        log.removeHandler(collector)
        log.setLevel(level)
    assert not complaints, complaints[0]


def assert_agree(found, expected, tolerance=None):
    """Compare two nests of tensors in dtype, shape and values."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        limits = {}
        if isinstance(theirs, torch.Tensor) and theirs.dtype in TOLERANCES and theirs.numel():
            share, largest = tolerance or TOLERANCES[theirs.dtype], theirs.detach().nan_to_num(0, 0, 0).abs().max()
            limits = {"rtol": share, "atol": share * max(float(largest), 0.1)}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **limits)


def assert_as_accurate(found, expected, precise):
    """Compare with float64's results. Where terms cancel, eager mode exceeds the tolerance, and sets the limit."""
    for ours, theirs, exact in zip(*map(tree_leaves, (found, expected, precise)), strict=True):
        try:
            assert_agree(ours, exact.to(theirs.dtype) if torch.is_tensor(exact) else exact)
        except AssertionError:
            if not (torch.is_tensor(theirs) and theirs.is_floating_point() and ours.dtype == theirs.dtype):
                raise
            limit = EAGER_ERRORS * float((theirs - exact).detach().nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(ours.double(), exact.double(), rtol=0, atol=limit, equal_nan=True)


def op_infos():
    """Return PyTorch's OpInfos by name, but for those whose results are arbitrary or that need a GPU."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db

    usable = (info for info in op_db if not info.has_nondeterministic_output)
    return {info.full_name: info for info in usable if not re.search("empty|jiterator", info.name)}


def samples_of(info, dtype, with_gradients=False):
    if not info.supports_dtype(dtype, "cpu"):
        return []
    trains = with_gradients and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return list(info.sample_inputs("cpu", dtype, requires_grad=trains, set_seed=False))


def is_claimed(info, sample):
    """Whether eager mode runs a sample with operators that the importer has, apart from allocations and updates."""
    used = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            used.add(operator)
            return operator(*args, **kwargs or {})

    with Recorder(), warnings.catch_warnings(action="ignore"):
        info.op(sample.input, *sample.args, **sample.kwargs)
    others = used - TRANSLATIONS.keys() - DECOMPOSITIONS.keys()
    updates = {
        each for each in others if each._schema.is_mutable and torch.Tag.nondeterministic_seeded not in each.tags
    }
    return bool(used) and all(re.search("empty|lift_fresh|native_batch_norm", str(each)) for each in others - updates)


def check(info, sample, database=None):
    """Run a sample both ways, with its gradients if it needs them, and return the plans. It raises if they differ."""

    def call(*args, **kwargs):
        return info.op(*args, **kwargs)

    def outcome(function, is_precise=False):
        def copy(x):
            return (x.double() if is_precise and x.is_floating_point() else x).detach().requires_grad_(x.requires_grad)

        args, kwargs = tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))
        torch.manual_seed(0)
        results = function(*args, **kwargs)
        ends, leaves = (
            [x for x in tree_leaves(side) if isinstance(x, torch.Tensor) and x.requires_grad]
            for side in (results, (args, kwargs))
        )
        slopes = [torch.linspace(-1, 2, end.numel()).view(end.shape).to(end.dtype) for end in ends]
        return results, torch.autograd.grad(ends, leaves, slopes, materialize_grads=True) if ends and leaves else ()

    torch.compiler.reset()
    with warnings.catch_warnings(action="ignore"), recorded_plans() as plans:
        expected, found = outcome(info.op), outcome(compiled(call, database, dynamic=False))
        try:
            assert_agree(found, expected)
        except AssertionError:
            assert_as_accurate(found, expected, outcome(info.op, is_precise=True))
    return plans
