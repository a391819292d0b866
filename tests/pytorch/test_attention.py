import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.models import Lambda, gpt2
from support.oracle import assert_attention, attention
from torch import nn
from torch.nn.attention.bias import causal_lower_right


def record(recording, model, *args, config=None, gaps=0, **kwargs):
    monitor = recording.start(model, config=config)
    model(*args, **kwargs)
    monitor.step()
    return recording.finish(gaps)


def logits(query, key, keep=None, bias=0, scale=None):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.double() @ key.double().mT * (scale or query.shape[-1] ** -0.5) + bias
    return scores if keep is None else scores.masked_fill(~keep, -math.inf)


def sdpa(**options):
    return Lambda(lambda self, q, k: F.scaled_dot_product_attention(q, k, k, **options))


@pytest.mark.parametrize("case", ["plain", "causal", "scale", "boolean", "bias", "minimum", "grouped", "lower right"])
def test_scaled_dot_product_attention(recording, case):
    query, key = 2 * torch.randn(3, 4, 6, 8), torch.randn(3, 2 if case == "grouped" else 4, 9, 8)
    keep = torch.rand(3, 1, 6, 9) > 0.4
    keep[0, 0, 2] = False  # a query that sees nothing is left out of the averages
    bias, triangle = torch.randn(4, 6, 9), torch.ones(6, 9, dtype=torch.bool)
    options, expected = {
        "plain": ({}, {}),
        "causal": ({"is_causal": True}, {"keep": triangle.tril()}),
        "scale": ({"scale": 1.7}, {"scale": 1.7}),
        "boolean": ({"attn_mask": keep}, {"keep": keep}),
        "bias": ({"attn_mask": bias}, {"bias": bias}),
        "minimum": ({"attn_mask": ~keep * torch.finfo().min}, {"keep": keep}),
        "grouped": ({"enable_gqa": True, "is_causal": True}, {"keep": triangle.tril()}),
        "lower right": ({"attn_mask": causal_lower_right(6, 9)}, {"keep": triangle.tril(3)}),
    }[case]
    assert_attention(record(recording, sdpa(**options), query, key), "", logits(query, key, **expected))


@pytest.mark.parametrize("shape", [(6, 8), (3, 6, 8), (2, 3, 4, 6, 8)])
def test_other_numbers_of_axes(recording, shape):
    query, key, keep = torch.randn(shape), torch.randn(shape), torch.ones(6, 6, dtype=torch.bool).triu()
    four = [tensor.reshape(-1, 4 if len(shape) == 5 else 1, 6, 8) for tensor in (query, key)]
    assert_attention(record(recording, sdpa(attn_mask=keep), query, key), "", logits(*four, keep))


def test_half_precision_under_autocast(recording):
    query, key = 8 * torch.randn(2, 2, 2, 16, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        run = record(recording, sdpa(), query, key)
    assert_attention(run, "", logits(query, key))


@pytest.mark.parametrize("written_out", [False, True])
def test_large_attention_is_sampled_with_every_head(recording, written_out):
    query, key = torch.randn(2, 3, 6, 700, 8)
    query = query * torch.arange(1, 7)[:, None, None]
    keep = torch.ones(700, 700, dtype=torch.bool).tril()
    eager = Lambda(lambda self, q, k: (q @ k.mT / 8**0.5).masked_fill(~keep, -math.inf).softmax(-1))
    heads = record(recording, eager if written_out else sdpa(is_causal=True), query, key).stats("attention_head")
    expected = attention(logits(query, key, keep))
    np.testing.assert_allclose(heads[["entropy", "softmax_max"]], expected[:, :2], rtol=0.05)
    assert np.all((heads.max_logit <= expected[:, 2] * 1.0001) & (heads.max_logit > expected[:, 2] * 0.6))


MULTI_HEAD = {
    "plain": {},
    "batch first": {"batch_first": True},
    "separate projections": {"kdim": 6, "vdim": 6, "bias": False},
    "extra keys": {"add_bias_kv": True, "add_zero_attn": True},
}


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("case", MULTI_HEAD)
def test_multihead_attention_against_its_own_weights(recording, case, need_weights):
    model = nn.MultiheadAttention(8, 2, **MULTI_HEAD[case])
    query, key = 3 * torch.randn(5, 3, 8), 3 * torch.randn(7, 3, model.kdim)
    if model.batch_first:
        query, key = query.transpose(0, 1), key.transpose(0, 1)
    masks = {"attn_mask": torch.ones(5, 7, dtype=torch.bool).triu(2), "key_padding_mask": torch.rand(3, 7) > 0.7}
    masks["key_padding_mask"][:, 0] = False
    weights = model(query, key, key, average_attn_weights=False, **masks)[1]
    heads = record(recording, model, query, key, key, need_weights=need_weights, **masks).stats("attention_head")
    np.testing.assert_allclose(heads[["entropy", "softmax_max"]], attention(weights.log())[:, :2], rtol=1e-4)


def test_the_layers_of_nn_transformer(recording):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    run = record(recording, model, torch.randn(2, 5, 8), torch.randn(2, 4, 8))
    expected = ["encoder.layers.0.self_attn", "decoder.layers.0.self_attn", "decoder.layers.0.multihead_attn"]
    assert list(run.stats("attention_hook").name) == expected


def hugging_face(family, implementation):
    if family == "gpt2":
        return gpt2(implementation, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.2}
    config = {
        "llama": lambda: transformers.LlamaConfig(**sizes, num_key_value_heads=2),
        "bert": lambda: transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
    }[family]()
    return transformers.AutoModel.from_config(config, attn_implementation=implementation).train()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_hugging_face_models_against_their_eager_weights(recording, family, implementation):
    model, twin = hugging_face(family, implementation), hugging_face(family, "eager")
    twin.load_state_dict(model.state_dict())
    batch = {
        "input_ids": torch.randint(64, (3, 12)),
        "attention_mask": torch.arange(12) < torch.tensor([[12], [9], [5]]),
    }
    layers = twin(**batch, output_attentions=True).attentions
    heads = record(recording, model, **batch).stats("attention_head")
    assert heads.name.nunique() == 2
    assert all("att" in name for name in heads.name)
    expected = np.concatenate([attention(weights.log())[:, :2] for weights in layers])
    np.testing.assert_allclose(heads[["entropy", "softmax_max"]], expected, rtol=1e-4)


def test_attention_written_with_bmm_and_a_softmax_module(recording):
    def attend(self, query, key):
        return self.softmax(torch.bmm(query.flatten(0, 1), key.flatten(0, 1).mT) * 0.3)

    model = Lambda(attend, softmax=nn.Softmax(-1), num_heads=4)
    query, key = torch.randn(2, 3, 4, 6, 8)
    assert_attention(record(recording, model, query, key), "", logits(query, key, scale=0.3))


def test_a_router_or_a_classifier_is_not_attention(recording):
    def forward(self, x):
        return self.gate(x).softmax(-1), (x @ self.gate.weight.T).softmax(-1), (x @ x.mT).softmax(0)

    assert "attention_hook" not in record(recording, Lambda(forward, gate=nn.Linear(8, 4)), torch.randn(2, 4, 8)).kinds


@pytest.mark.parametrize(("order", "axes"), [("s,b,h,d", (2, 0, 1, 3)), ("b,s,h,d", (0, 2, 1, 3))])
def test_l2_targets_read_q_and_k_of_a_kernel_that_cannot_be_seen_into(recording, order, axes):
    opaque = Lambda(lambda self, q, k: q + k)
    model = Lambda(lambda self, q, k: self.core(q, k) + self.other(q, k), core=opaque, other=sdpa())
    query, key = torch.randn(2, 3, 4, 6, 8)
    config = {"recording_l2_features": True, "l2_targets": {"attention_hook": ["0:core"]}, "sa_order": order}
    run = record(recording, model, query.permute(axes), key.permute(axes), config=config)
    assert set(run.stats("attention_hook").name) == {"core"}
    assert_attention(run, "core", logits(query, key, torch.ones(6, 6, dtype=torch.bool).tril()))
    assert "core.attention," in next(recording.directory.glob("*/attention_hook_*.csv")).read_text()


def test_attention_seen_inside_a_target_has_its_real_mask(recording):
    model = Lambda(lambda self, q, k: self.core(q, k), core=Lambda(lambda self, q, k: self.inner(q, k), inner=sdpa()))
    query, key = torch.randn(2, 3, 4, 6, 8)
    run = record(recording, model, query, key, config={"l2_targets": {"attention_hook": ["core"]}})
    assert_attention(run, "core", logits(query, key))


def test_a_target_without_attention_is_reported(recording, caplog):
    model = nn.Sequential(nn.Linear(8, 4))
    record(recording, model, torch.randn(5, 8), config={"l2_targets": {"attention_hook": ["0:0"]}}, gaps=1)
    assert "attention of '0'" in caplog.text


def test_each_call_and_micro_step_has_its_row(recording):
    model = Lambda(lambda self, q, k: self.core(q, k) + self.core(3 * q, k), core=sdpa())
    monitor, batches = recording.start(model), torch.randn(2, 2, 3, 4, 6, 8, requires_grad=True)
    for query, key in batches:
        model(query, key).sum().backward()
    monitor.step()
    run = recording.finish()
    for micro_step, (query, key) in enumerate(batches):
        for call, factor in enumerate((1, 3)):
            assert_attention(run, "core", logits(factor * query, key), micro_step=micro_step, call=call)


def test_nan_logits_show_as_nan(recording):
    query, key = torch.randn(2, 1, 2, 4, 8)
    query[0, 1, 0, 0] = math.nan
    heads = record(recording, sdpa(), query, key).stats("attention_head")
    assert list(np.isnan(heads.entropy)) == [False, True]
