"""flash_attn, TransformerEngine and torch_npu, through the stand-ins in `support.kernels`."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import kernels
from support.kernels import ascend, flash_attn_2, flash_attn_3
from support.kernels.transformer_engine import DotProductAttention
from support.models import Lambda, sgd
from support.oracle import assert_attention, attention, weights
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import modeling_flash_attention_utils as hugging_face_flash

QUERIES, KEYS = [5, 0, 1, 9, 3], [7, 2, 4, 9, 2]
"""The lengths of packed sequences."""
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", flash_attn_2)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_attn_3)
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define(ascend.SCHEMA)
        library.impl("npu_fusion_attention", ascend.fusion_attention, "CompositeImplicitAutograd")
        yield
    kernels.SEEN.clear()


def bounds(lengths):
    return torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32)


def ends(lengths):
    return np.cumsum(lengths).tolist()


def dense(heads=4):
    """q and k as (batch, positions, heads, width), with two heads of keys."""
    return 2 * torch.randn(5, 6, heads, 8), torch.randn(5, 9, 2, 8)


def packed(queries=QUERIES, keys=KEYS):
    return 2 * torch.randn(sum(queries), 4, 8), torch.randn(sum(keys), 2, 8)


def record(recording, function, *args, gaps=0, config=None, **kwargs):
    model = function if isinstance(function, nn.Module) else Lambda(lambda _, *a, **k: function(*a, **k))
    monitor = recording.start(model, config=config)
    model(*args, **kwargs)
    monitor.step()
    return recording.finish(gaps)


def check(recording, function, *args, **kwargs):
    run = record(recording, function, *args, **kwargs)
    assert len(run.stats("attention_hook")) == len(kernels.SEEN) == 1
    assert_attention(run, "", kernels.seen_logits())


FLASH = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.7},
    "window": {"window_size": (2, 1)},
    "left window": {"window_size": (1, -1)},
    "soft cap": {"softcap": 1.5, "causal": True, "window_size": (3, 3)},
    "alibi": {"alibi_slopes": torch.tensor([1.0, 0.5, 0.2, 0.1]), "softcap": 2.0},
    "alibi for each item": {"alibi_slopes": torch.linspace(0, 2, 20).view(5, 4), "causal": True},
}


@pytest.mark.parametrize("case", FLASH)
@pytest.mark.parametrize("is_packed", [False, True])
def test_flash_attn_2(recording, case, is_packed):
    query, key = packed() if is_packed else dense()
    lengths = (bounds(QUERIES), bounds(KEYS), 9, 9) if is_packed else ()
    function = flash_attn_2.flash_attn_varlen_func if is_packed else flash_attn_2.flash_attn_func
    check(recording, function, query, key, key, *lengths, **FLASH[case])


@pytest.mark.parametrize("form", ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
def test_flash_attn_with_stacked_inputs(recording, form):
    arguments = {
        "qkvpacked": (torch.randn(2, 6, 3, 4, 8),),
        "kvpacked": (dense()[0], torch.randn(5, 9, 2, 2, 8)),
        "varlen_qkvpacked": (torch.randn(sum(KEYS), 3, 4, 8), bounds(KEYS), 9),
        "varlen_kvpacked": (packed()[0], torch.randn(sum(KEYS), 2, 2, 8), bounds(QUERIES), bounds(KEYS), 9, 9),
    }[form]
    check(recording, getattr(flash_attn_2, f"flash_attn_{form}_func"), *arguments, 0.0, 0.9, True)


@pytest.mark.parametrize("case", ["positional", "chunks", "qv", "fp8", "stacked groups", "partly used"])
def test_flash_attn_3(recording, case):
    (query, key), function, options = dense(), flash_attn_3.flash_attn_func, {}
    arguments = (query, key, torch.randn(5, 9, 2, 16), None, True)
    if case == "chunks":
        options = {"attention_chunk": 4}
    elif case == "qv":
        options = {"qv": torch.randn(5, 6, 4, 16)}
    elif case == "fp8":
        arguments = (query.to(torch.float8_e4m3fn), key.to(torch.float8_e4m3fn), key)
        options = {"q_descale": torch.rand(5, 2), "k_descale": 3 * torch.rand(5, 2)}
    elif case == "stacked groups":
        function, arguments = flash_attn_3.flash_attn_qkvpacked_func, (torch.randn(2, 6, 8, 8),)
        options = {"num_heads_q": 4}
    elif case == "partly used":
        (query, key), function = packed(), flash_attn_3.flash_attn_varlen_func
        used = torch.tensor([[2, 0, 1, 7, 3], [6, 1, 4, 8, 1]], dtype=torch.int32)
        arguments = (query, key, key, bounds(QUERIES), bounds(KEYS), 9, 9, *used, None, True)
    check(recording, function, *arguments, **options)


def test_a_users_function_of_the_same_name_is_not_taken_for_the_librarys(recording):
    def flash_attn_func(q, k, causal=False):
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        return flash_attn_2.flash_attn_func(q, k, k, causal=True)

    check(recording, flash_attn_func, *(one.transpose(1, 2) for one in dense()))


def test_two_calls_in_a_row_have_a_row_each(recording):
    (query, key), function = dense(), flash_attn_2.flash_attn_func
    run = record(recording, lambda: [function(query, key, key, causal=causal) for causal in (False, True)])
    for call in (0, 1):
        assert_attention(run, "", kernels.seen_logits(call), call=call)


@pytest.mark.parametrize("batch", ["whole", "padded", "flattened"])
@pytest.mark.parametrize("version", [2, 3])
def test_as_hugging_face_calls_flash_attn(recording, monkeypatch, version, batch):
    library, utilities = {2: flash_attn_2, 3: flash_attn_3}[version], hugging_face_flash
    found = library.flash_attn_func, library.flash_attn_varlen_func, None, utilities._pad_input, utilities._unpad_input
    monkeypatch.setattr(utilities, "_lazy_imports", lambda *_, **__: found)
    monkeypatch.setattr(utilities, "_loaded_implementation", None)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.MistralConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, sliding_window=4
    )
    model, tokens = transformers.AutoModel.from_config(config, attn_implementation="eager"), torch.randint(64, (3, 12))
    lengths = [12, 12, 12] if batch == "whole" else [12, 9, 5]
    is_real = torch.arange(12) < torch.tensor(lengths)[:, None]
    layers = model(tokens, is_real, output_attentions=True).attentions
    expected = np.concatenate([attention((one * is_real[:, None, :, None]).log())[:, :2] for one in layers])
    inputs = {"input_ids": tokens, "attention_mask": is_real}
    if batch == "flattened":
        inputs = {"input_ids": tokens[is_real][None], "position_ids": torch.cat(list(map(torch.arange, lengths)))[None]}
    model.config._attn_implementation = f"flash_attention_{version}"
    heads = record(recording, model.train(), **inputs, use_cache=False).stats("attention_head")
    assert len(kernels.SEEN) == 2
    assert list(heads.name.unique()) == ["layers.0.self_attn", "layers.1.self_attn"]
    np.testing.assert_allclose(heads[["entropy", "softmax_max"]], expected, rtol=1e-4)


def padding(lengths, size):
    return (torch.arange(size) >= torch.tensor(lengths)[:, None])[:, None, None]


SHORT_QUERIES, SHORT_KEYS = [6, 2, 4, 1, 5], [9, 3, 2, 8, 5]
PADDING = {"attention_mask": (padding(SHORT_QUERIES, 6), padding(SHORT_KEYS, 9))}
LENGTHS = {"cu_seqlens_q": bounds(SHORT_QUERIES), "cu_seqlens_kv": bounds(SHORT_KEYS)}
BIAS = torch.linspace(-9, 9, 6 * 6 * 9).sin().view(1, 6, 6, 9)
ENGINE = {
    "causal": ({}, {}),
    "no mask for one call": ({"softmax_scale": 0.9}, {"attn_mask_type": "no_mask"}),
    "bottom right": ({"attn_mask_type": "causal_bottom_right", "window_size": (2, 0)}, {}),
    "window": ({"attn_mask_type": "no_mask"}, {"window_size": (1, 2)}),
    "window at the top left": ({"attn_mask_type": "no_mask", "bottom_right_diagonal": False}, {"window_size": (1, 0)}),
    "padding": ({"attn_mask_type": "padding"}, PADDING),
    "padding, bottom right": ({"attn_mask_type": "padding_causal_bottom_right"}, PADDING),
    "lengths": ({}, {"attn_mask_type": "padding,causal", **LENGTHS}),
    "lengths, bottom right": ({"attn_mask_type": "padding_causal_bottom_right"}, LENGTHS),
    "arbitrary": ({"attn_mask_type": "arbitrary"}, {"attention_mask": BIAS[0, :5, None] > 0.5}),
    "bias before the scale": ({}, {"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": BIAS}),
    "bias after the scale": ({}, {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": BIAS}),
    "alibi": ({"attn_mask_type": "no_mask"}, {"core_attention_bias_type": "alibi"}),
    "own slopes": ({}, {"core_attention_bias_type": "alibi", "alibi_slopes": torch.linspace(0, 1, 6)}),
    "sinks": ({"softmax_type": "learnable", "attn_mask_type": "padding"}, PADDING),
}


@pytest.mark.parametrize(("case", "layout"), [*((case, "sbhd") for case in ENGINE), ("lengths", "bshd")])
def test_transformer_engine(recording, case, layout):
    settings, options = ENGINE[case]
    query, key = (one.transpose(0, 1) if layout == "sbhd" else one for one in dense(heads=6))
    check(recording, DotProductAttention(6, 8, 2, qkv_format=layout, **settings), query, key, key, **options)


@pytest.mark.parametrize("gap", [0, 2])
@pytest.mark.parametrize("mask_type", ["padding", "padding_causal", "padding_causal_bottom_right"])
def test_transformer_engine_on_packed_sequences(recording, mask_type, gap):
    room = np.add(QUERIES, gap), np.add(KEYS, gap)
    options = {"cu_seqlens_q": bounds(QUERIES), "cu_seqlens_kv": bounds(KEYS), "qkv_format": "thd"}
    if gap:
        options |= {"cu_seqlens_q_padded": bounds(room[0]), "cu_seqlens_kv_padded": bounds(room[1])}
    query, key = packed(*room)
    check(recording, DotProductAttention(4, 8, 2, attn_mask_type=mask_type), query, key, key, **options)


def test_a_subclass_with_its_own_arguments_as_in_megatron(recording):
    class TEDotProductAttention(DotProductAttention):
        def forward(self, query, key, value, attention_mask, attn_mask_type, packed_seq_params=None):
            query, key, value = (one.squeeze(1) for one in (query, key, value))
            options = {"attn_mask_type": f"padding_{attn_mask_type.name}", **vars(packed_seq_params)}
            return super().forward(query, key, value, attention_mask, **options)

    query, key = (one[:, None] for one in packed())
    lengths = SimpleNamespace(qkv_format="thd", cu_seqlens_q=bounds(QUERIES), cu_seqlens_kv=bounds(KEYS))
    check(recording, TEDotProductAttention(4, 8, 2), query, key, key, None, SimpleNamespace(name="causal"), lengths)


@pytest.mark.parametrize("config", [None, {"l2_targets": {"attention_hook": ["core"]}}])
def test_context_parallelism_is_a_gap_and_not_a_wrong_number(recording, config):
    core, (query, key) = DotProductAttention(4, 8, 2, cp_group=SimpleNamespace(size=lambda: 2)), dense()
    model = Lambda(lambda self: self.core(query, key[:, :6], key[:, :6]), core=core)
    assert "attention_hook" not in record(recording, model, gaps=1, config=config).kinds
    assert recording.gaps()[0]["part"] == "attention of 'core'"
    assert "context parallelism" in recording.gaps()[0]["reason"]


def fusion_attention(*args, **kwargs):
    return torch.ops.npu.npu_fusion_attention(*args, **kwargs)[0]


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD"])
def test_npu_layouts(recording, layout):
    arrange = {
        "BSH": lambda one: one.flatten(2),
        "SBH": lambda one: one.flatten(2).transpose(0, 1),
        "BSND": lambda one: one,
        "BNSD": lambda one: one.transpose(1, 2),
    }[layout]
    (query, key), mask = map(arrange, dense()), torch.rand(5, 1, 6, 9) > 0.6
    check(recording, fusion_attention, query, key, key, 4, layout, torch.randn(5, 4, 6, 9), None, mask, 0.3)


def test_npu_through_a_python_function(recording, monkeypatch):
    def npu_fusion_attention(query, key, value, head_num, input_layout, scale=1.0):
        return torch.ops.npu.npu_fusion_attention.default(query, key, value, head_num, input_layout, scale=scale)

    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu_fusion_attention=npu_fusion_attention))
    query, key = dense()
    check(recording, npu_fusion_attention, query, key, key, 4, "BSND", 0.2)


BAND = ~torch.ones(9, 9, dtype=torch.bool).tril(1).triu(-2)
SPARSE = {
    "no mask, so no mode": {"sparse_mode": 3, "atten_mask": None},
    "default": {"atten_mask": BAND, "pre_tockens": 2, "next_tockens": 1},
    "whole": {"sparse_mode": 1, "atten_mask": BAND.byte(), "next_tockens": 0},
    "top left": {"sparse_mode": 2},
    "bottom right": {"sparse_mode": 3, "pre_tockens": 1},
    "band": {"sparse_mode": 4, "pre_tockens": 3, "next_tockens": -1},
    "prefix": {"sparse_mode": 6, "prefix": [4, 2, 3, 6, 1]},
    "sinks": {"sink": torch.linspace(-1, 3, 4), "sparse_mode": 2},
}
CUT = {
    "last one cut": {"sparse_mode": 7, "pre_tockens": 9, "next_tockens": -2},
    "first one cut": {"sparse_mode": 8, "pre_tockens": 9, "next_tockens": 1},
}


@pytest.mark.parametrize("case", SPARSE)
def test_npu_sparse_modes(recording, case):
    (query, key), options = dense(), {"atten_mask": TRIANGLE} | SPARSE[case]
    if options.get("sparse_mode", 0) < 2:
        options["atten_mask"] = options["atten_mask"][:6]
    check(recording, fusion_attention, query, key, key, head_num=4, input_layout="BSND", **options)


def test_npu_prefix_with_its_whole_mask(recording):
    (query, key), prefix = dense(), [4, 3, 5, 9, 6]
    mask = TRIANGLE[3:9, :9] & (torch.arange(9) >= torch.tensor(prefix).view(5, 1, 1, 1))
    check(recording, fusion_attention, query, key, key, 4, "BSND", atten_mask=mask, prefix=prefix, sparse_mode=5)


@pytest.mark.parametrize("case", SPARSE | CUT)
def test_npu_packed_sequences(recording, case):
    lengths = [5, 0, 1, 9, 3], [7, 2, 4, 9, 6]
    (query, key), options = packed(*lengths), {"atten_mask": TRIANGLE, "scale": 0.4} | (SPARSE | CUT)[case]
    options |= {"actual_seq_qlen": [*ends(lengths[0]), 0], "actual_seq_kvlen": [*ends(lengths[1]), 0]}
    check(recording, fusion_attention, query, key, key, 4, "TND", **options)


@pytest.mark.parametrize("case", ["one row", "short alibi", "short alibi, packed"])
def test_npu_position_biases(recording, case):
    def alibi(size):
        return torch.tensor([0.5, 0.125]).view(1, 2, 1, 1) * (torch.arange(size) - torch.arange(size)[-1024:, None])

    query, key = torch.randn(2, 1, 1100, 2, 8)
    options = {"input_layout": "BSND", "pse": alibi(1100), "sparse_mode": 2, "atten_mask": TRIANGLE, "scale": 0.3}
    if case == "one row":
        query, key, options["pse"] = query[:, :7], key[:, :7], torch.randn(1, 2, 1, 7)
    elif case == "short alibi, packed":
        query, key = query[0], key[0]
        options |= {"input_layout": "TND", "pse": alibi(1030)}
        options |= {"actual_seq_qlen": [70, 1100], "actual_seq_kvlen": [70, 1100]}
    check(recording, fusion_attention, query, key, key, 2, **options)


def test_many_packed_sequences_are_sampled_by_token(recording):
    lengths = [400] * 6 + [8] * 200
    query, key = packed(lengths, lengths)
    query *= torch.tensor([0.1, 0.5, 1, 2])[:, None]
    function = flash_attn_2.flash_attn_varlen_func
    run = record(recording, function, query, key, key, bounds(lengths), bounds(lengths), 400, 400, causal=True)
    parts = np.array([attention(one[None]) for one in kernels.SEEN[0]])
    heads = run.stats("attention_head")
    np.testing.assert_allclose(heads[["entropy", "softmax_max"]], np.average(parts, 0, lengths)[:, :2], rtol=0.05)
    assert np.all(heads.max_logit <= parts[..., 2].max(0) * 1.0001)


@pytest.mark.parametrize("is_packed", [False, True])
def test_long_sequences_take_little_memory_and_no_float64_and_wait_for_nothing(recording, monkeypatch, is_packed):
    for route in (kernels.Extension, flash_attn_2.FlashAttnFunc):
        monkeypatch.setattr(route, "apply", lambda first, second, *_: second.stride())
    tensor, lengths = torch.ones(1, 2**17, 1, 128, dtype=torch.bfloat16).expand(-1, -1, 2, -1), bounds([2**16] * 2)
    function, arguments = flash_attn_2.flash_attn_func, [tensor] * 3
    if is_packed:
        function, arguments = flash_attn_2.flash_attn_varlen_func, [*[tensor[0]] * 3, lengths, lengths, 2**16, 2**16]
    model = Lambda(lambda _: function(*arguments, window_size=(2**17, 2**17)))
    monitor = recording.start(model, config={"recording_l2_features": True})
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
        model()
    monitor.step()
    events = profile.profiler.kineto_results.events()
    assert max(event.nbytes() for event in events) <= 4 * 2**22
    assert not {"aten::item", "aten::nonzero"} & {event.name() for event in events}
    inputs = (pair for event in events for pair in zip(event.dtypes(), event.shapes(), strict=True))
    assert {"float", "double"} & {dtype for dtype, shape in inputs if shape} == {
        "float"
    }  # a Python number has no shape
    entropy = recording.finish().stats("attention_hook").entropy[0]
    assert entropy == pytest.approx(np.log(2**16 if is_packed else 2**17), rel=1e-4)


class Layer(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.library, self.qkv, self.dropout = library, nn.Linear(8, 96), nn.Dropout(0.1)
        self.core = DotProductAttention(4, 8, qkv_format="bshd") if library == "engine" else None

    def forward(self, x):
        q, k, v = self.dropout(self.qkv(x)).unflatten(-1, (3, 4, 8)).unbind(2)
        if self.library == "npu":
            return fusion_attention(q, k, v, 4, "BSND", atten_mask=TRIANGLE, sparse_mode=3)
        if self.library == "packed":
            lengths = bounds([4, 8])
            return flash_attn_2.flash_attn_varlen_func(
                *(one.flatten(0, 1) for one in (q, k, v)), lengths, lengths, 8, 8
            )
        return self.core(q, k, v) if self.core else flash_attn_2.flash_attn_func(q, k, v, causal=True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("library", ["flash", "packed", "engine", "npu"])
def test_training_is_bit_identical_and_a_recomputation_adds_no_row(recording, library, reentrant):
    def trained(attach):
        torch.manual_seed(1)
        model = Lambda(lambda self, x: checkpoint(self.layer, x, use_reentrant=reentrant), layer=Layer(library))
        optimizer = sgd(model)
        attach(model, optimizer, {"feature_interval": 2})
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(2, 6, 8, requires_grad=True)).square().mean().backward()
            optimizer.step()
        return weights(model), torch.get_rng_state()

    torch.testing.assert_close(trained(recording.start), trained(lambda *_: None), rtol=0, atol=0)
    assert list(recording.finish().stats("attention_hook").step) == [0, 2]
