"""The real `flex_attention`. On a CPU it has no backward, so q, k and v need no gradient here."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.models import Lambda, sgd
from support.oracle import assert_attention, attention, weights
from torch import nn
from torch._dynamo.eval_frame import _TorchDynamoContext
from torch._dynamo.testing import CompileCounter
from torch._inductor import config as inductor_config
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers.integrations.flex_attention import WrappedFlexAttention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def record(recording, function, *args, gaps=0, **kwargs):
    model = function if isinstance(function, nn.Module) else Lambda(lambda _, *a, **k: function(*a, **k))
    monitor = recording.start(model)
    output = model(*args, **kwargs)
    monitor.step()
    return recording.finish(gaps), output


def product(query, key, scale):
    return query.double() @ key.double().repeat_interleave(query.shape[1] // key.shape[1], 1).mT * scale


@pytest.mark.parametrize("route", ["eager", "compiled", "compiled partial"])
def test_score_mod_and_block_mask(recording, route):
    query, key = 2 * torch.randn(2, 4, 12, 16), torch.randn(2, 2, 12, 16)
    slopes, bias, documents = torch.rand(4), torch.randn(2, 1, 12, 12), torch.tensor([[0] * 5 + [1] * 7, [0] * 12])

    def score_mod(score, item, head, row, column):
        return 3 * torch.tanh(score / 3) - slopes[head] * (row - column) + bias[item][0][row][column]

    def mask_mod(item, head, row, column):
        return (row >= column) & (documents[item, row] == documents[item, column])

    options = {"block_mask": create_block_mask(mask_mod, 2, None, 12, 12, "cpu", 4), "scale": 0.4, "enable_gqa": True}
    function = partial(flex_attention, **options)
    if route == "compiled":
        function = partial(torch.compile(flex_attention, backend="eager"), **options)
    elif route == "compiled partial":
        function = torch.compile(function, backend="eager")
    run, output = record(recording, function, query, key, key, score_mod)
    distance = torch.arange(12)[:, None] - torch.arange(12)
    logits = 3 * (product(query, key, 0.4) / 3).tanh() - slopes[:, None, None] * distance + bias
    logits.masked_fill_((distance < 0) | (documents[:, None, :, None] != documents[:, None, None]), -math.inf)
    torch.testing.assert_close(output, logits.softmax(-1).float() @ key.repeat_interleave(2, 1))
    assert_attention(run, "", logits)


@pytest.mark.slow
@inductor_config.patch({"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False})  # builds nothing but the kernel
def test_inductors_kernel_goes_by_the_listed_blocks(recording):
    """A window that is given by blocks alone. The table of biases has no entries for what lies outside them."""
    query, key = torch.randn(2, 1, 2, 384, 16)
    table, blocks = torch.randn(256), partial(torch.tensor, dtype=torch.int32)
    diagonal = blocks([[[1, 1, 1]]]), blocks([[[[0, 1, 2], [1, 0, 2], [2, 0, 1]]]])
    below = blocks([[[0, 1, 1]]]), blocks([[[[0, 1, 2], [0, 1, 2], [1, 0, 2]]]])
    mask = BlockMask.from_kv_blocks(*diagonal, *below, mask_mod=lambda b, h, row, column: row >= column)
    function = torch.compile(flex_attention)
    run, output = record(recording, function, query, key, key, lambda s, b, h, i, j: s + table[(i - j).abs()], mask)
    rows, columns = torch.arange(384)[:, None], torch.arange(384)
    logits = product(query, key, 0.25) + table[(rows - columns).clamp(0, 255)]
    logits.masked_fill_((rows < columns) | (rows // 128 - columns // 128 > 1), -math.inf)
    torch.testing.assert_close(output, logits.softmax(-1).float() @ key)
    assert_attention(run, "", logits)


def test_sampled_rows_keep_their_own_indices(recording):
    query, key = torch.randn(2, 3, 2, 900, 16)
    mask = create_block_mask(lambda b, h, row, column: row >= column, None, None, 900, 900, "cpu")
    function = torch.compile(flex_attention, backend="eager")
    run, _ = record(recording, function, query, key, key, lambda s, b, h, i, j: s * (1 + b + h) + i / 9, mask)
    factors = 1 + torch.arange(3).view(3, 1, 1, 1) + torch.arange(2).view(2, 1, 1)
    logits = product(query, key, 0.25) * factors + torch.arange(900)[:, None] / 9
    expected = attention(logits.masked_fill(torch.ones(900, 900).triu(1).bool(), -math.inf))
    np.testing.assert_allclose(run.stats("attention_head")[["entropy", "softmax_max", "max_logit"]], expected, 0.05)


def test_as_hugging_face_calls_it(recording, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(WrappedFlexAttention, "_instance", None)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").requires_grad_(False)
    batch = torch.randint(64, (2, 12)), torch.arange(12) < torch.tensor([[12], [7]])
    expected = attention(model(*batch, output_attentions=True).attentions[0].log())[:, :2]
    model.set_attn_implementation("flex_attention")
    heads = record(recording, model.train(), *batch)[0].stats("attention_head")
    assert set(heads.name) == {"layers.0.self_attn"}
    np.testing.assert_allclose(heads[["entropy", "softmax_max"]], expected, rtol=1e-4)


@pytest.mark.parametrize("is_flex", [True, False])
def test_a_compiled_function_is_compiled_once_and_training_is_the_same(recording, is_flex):
    def attend(self, x):
        with torch.device("cpu"):  # a mode of the user's, which has to stay at the bottom of the stack
            x = self.kernel(x, x, x)
        return self.head(F.scaled_dot_product_attention(x, x, x))

    def trained(attach):
        torch.manual_seed(1)
        torch.compiler.reset()
        counter, function = CompileCounter(), flex_attention if is_flex else lambda q, k, v: q * k + v
        model = Lambda(attend, kernel=torch.compile(function, backend=counter, fullgraph=True), head=nn.Linear(16, 1))
        attach(model, optimizer := sgd(model), {"feature_interval": 2})
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(2, 2, 8, 16)).square().mean().backward()
            optimizer.step()
        assert counter.frame_count == 1
        return weights(model)

    torch.testing.assert_close(trained(recording.start), trained(lambda *_: None), rtol=0, atol=0)
    assert list(recording.finish().stats("attention_hook").step) == ([0, 0, 2, 2] if is_flex else [0, 2])


def test_nothing_is_left_behind_also_after_an_error(recording):
    before = dict(vars(_TorchDynamoContext))
    model = Lambda(
        lambda self, x: self.kernel(x), kernel=torch.compile(lambda x: x[torch.tensor([9])], backend="eager")
    )
    monitor = recording.start(model)
    with pytest.raises(IndexError):
        model(torch.ones(3))
    assert torch._C._len_torch_function_stack() == 0
    monitor.close()
    assert dict(vars(_TorchDynamoContext)) == before
