import logging
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sketchtune
from harness.torch_cases import assert_agree, compiled
from sketchtune.importers.torch.backend import compile_graph
from tests.importers.torch.nets import WORDS, Transformer, conv_net

pytestmark = pytest.mark.usefixtures("inference")


def origins(plans):
    return {layer.origin for plan in plans for part in plan.parts for layer in part.model.profile()}


def test_the_backend_is_found_by_name_without_an_import(tmp_path):
    script = """if True:
        import sys, torch
        assert "sketchtune" not in sys.modules
        layer, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
        torch.testing.assert_close(torch.compile(layer, backend="sketchtune")(x), layer(x))
        assert "sketchtune.models.model" in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])


def test_attention_norms_and_convolutions_stay_whole(compile, plans):
    for net, x in (Transformer(), torch.randint(WORDS, (1, 9))), (conv_net(), torch.randn(1, 3, 12, 12)):
        assert_agree(compile(net.eval())(x), net(x))
    text, image = ([layer.operators for layer in plan.parts[0].model.profile()] for plan in plans)
    assert sum("scaled_dot_product_flash_attention_for_cpu" in operators for operators in text) == 1
    assert sum("native_layer_norm" in operators for operators in text) == 1
    assert image[0] == ("convolution", "relu")  # with the batch norm in its weights


def test_heads_that_are_split_from_one_product_are_not_copied(compile, plans):
    def attend(x):
        return F.scaled_dot_product_attention(*(each.view(1, 9, 2, 4).transpose(1, 2) for each in x.chunk(3, 2)))

    x = torch.randn(1, 9, 24)
    assert_agree(compile(attend)(x), attend(x))
    assert len(plans[0].parts[0].model.profile()) == 1


def test_a_mask_that_several_layers_use_is_computed_once(compile, plans):
    def layers(x, mask):
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, mask)
        return x

    args = torch.randn(1, 2, 9, 4), torch.rand(9, 9) > 0.3
    assert_agree(compile(layers)(*args), layers(*args))
    assert sum("where" in layer.operators for layer in plans[0].parts[0].model.profile()) == 1


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorch_s_own_transformer_layers_are_ours(compile, plans, norm_first):
    def function(x, padding):
        causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
        y = layer(x, causal if norm_first else None, padding)
        return layer.self_attn(y, y, y, padding, need_weights=norm_first)

    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first).eval()
    args = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    assert_agree(compile(function)(*args), function(*args))
    assert [plan.left for plan in plans] == [{}]


def test_what_has_no_translation_runs_between_parts_and_is_logged(compile, plans, caplog):
    def function(x):
        return torch.fft.rfft((x * 2).sort().values).abs().exp() + (x * 2).sum()

    x = torch.rand(3, 8) / 9
    with caplog.at_level(logging.INFO, "sketchtune"):
        assert_agree(compile(function)(x), function(x))
    assert len(plans[0].parts) == 2
    assert "PyTorch runs aten.sort.default (1 of them): it has no translation" in caplog.messages
    assert "PyTorch runs aten.abs.default (1 of them): a tensor is of torch.complex64" in caplog.messages


def test_only_the_operators_of_a_workload_without_a_kernel_go_to_pytorch(database, monkeypatch, caplog):
    def function(a, b):
        product = a @ b
        return product, product.softmax(0), product @ b

    def refusing(func, target):
        if "softmax" in func.name:
            raise sketchtune.Error("it fails its check")
        return type(database).in_order_of_merit(database, func, target)

    monkeypatch.setattr(database, "in_order_of_merit", refusing)
    args = torch.randn(2, 6, 6)
    run = torch.compile(function, backend=compile_graph, options={"database": database})
    with caplog.at_level(logging.INFO, "sketchtune"):
        assert_agree(run(*args), function(*args))
    assert "PyTorch will run what could not be compiled: it fails its check" in caplog.messages
    assert "PyTorch runs aten._softmax.default (1 of them): no kernel could be made for it" in caplog.messages
    assert "2 of 3 operators are ours (parts: 1)" in caplog.messages


def test_any_operator_is_folded_if_it_reads_only_weights(compile, plans):
    class Net(nn.Linear):
        def forward(self, x):
            return x @ self.weight.sort().values.atan()

    net, x = Net(4, 4), torch.randn(2, 4)
    assert_agree(compile(net)(x), net(x))
    assert (plans[0].operators, plans[0].left) == (1, {})


def test_random_numbers_are_those_of_eager_mode_and_new_in_each_call(compile):
    def function(x):
        first = torch.rand_like((x + 1).atan() * 2)
        return first * 2, torch.randn(3) + x

    def two_calls(run):
        torch.manual_seed(2)
        return run(torch.ones(3)), run(torch.ones(3))

    assert_agree(two_calls(compile(function)), two_calls(function))


def test_a_user_s_operator_runs_in_each_call_even_on_weights(compile):
    calls = []

    @torch.library.custom_op("tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x * len(calls)

    counted.register_fake(torch.empty_like)
    weight = nn.Parameter(torch.ones(3))
    run = compile(lambda x: counted(weight) + x)
    assert [run(torch.ones(3))[0] for _ in range(2)] == [2, 3]


def test_control_flow_and_recurrent_layers_run(compile):
    def function(x):
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,))
        return lstm(chosen + 1)[0] * 2 if chosen.max() > 0 else chosen

    lstm, run = nn.LSTM(4, 4), compile(function)
    for x in torch.rand(3, 4), -torch.rand(3, 4):
        assert_agree(run(x), function(x))


def test_a_budget_tunes_all_parts_and_a_later_compile_uses_the_records(plans, tmp_path):
    def function(a, b):
        return (a @ b).atan().softmax(1)

    args, database = torch.randn(2, 24, 24), tmp_path / "tuned.db"
    tuning = {"database": database, "trials": 12, "progress": False, "seed": 0}
    for options in tuning, {"database": database}:
        assert_agree(torch.compile(function, backend=compile_graph, options=options)(*args), function(*args))
        with sketchtune.Database(database) as db:
            assert (len(db.workloads()), db.count()) == (2, 12)
    assert (len(plans), origins(plans)) == (2, {"record"})
    compiled(function)(*args)
    assert origins(plans[2:]) == {"estimate"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"time_limt": 5}}, "there is no option 'time_limt'; the options are .* time_limit"),
        ({"options": {"trials": -1}}, "trials"),
        ({"options": {"strict": True, "database": None}}, "no working record"),
        ({"mode": "max-autotune"}, "to tune, give a budget"),
    ],
)
def test_bad_options_are_refused_by_name(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.exp, backend=compile_graph, **settings)(torch.ones(3))


def test_the_package_does_not_load_pytorch_until_it_is_needed():
    script = "import sys, sketchtune; sketchtune.from_torch; sketchtune.tune; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
