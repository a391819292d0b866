"""Attention against the scores of eager attention in float64."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from mindspore.utils.ms_dispatch import MsDispatchMode
from support import oracle
from support.ms_jobs import Block, array, seeded

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return Tensor(RANDOM.normal(size=shape), ms.float32)


def record(recording, cell, *inputs, config=None, gaps=0, **options):
    net = nn.SequentialCell()
    net.insert_child_to_cell("attention", cell)
    monitor = recording.start(net.set_train(), None, {"recording_l2_features": True, **(config or {})})
    outputs = []

    def forward(*inputs):
        outputs.append(cell(*inputs, **options))
        return inputs[0].sum()

    ms.grad(forward)(*inputs)
    monitor.step()
    return recording.finish(gaps), outputs[0]


def test_attention_written_by_hand(recording):
    run, (_, scores) = record(recording, seeded(Block()), normal(3, 5, 8), gain=2.0)
    oracle.assert_attention(run, "attention", array(scores))


def test_multihead_attention_with_its_masks(recording):
    cell, x = seeded(nn.MultiheadAttention(8, 2, batch_first=True)), normal(3, 5, 8)
    causal, padding = np.triu(np.ones((5, 5), bool), 1), np.arange(5) >= np.array([[5], [4], [2]])
    run, _ = record(recording, cell, x, x, x, attn_mask=Tensor(causal), key_padding_mask=Tensor(padding))
    projected = array(x) @ array(cell.in_proj_weight).T + array(cell.in_proj_bias)
    query, key, _ = projected.reshape(3, 5, 3, 2, 4).transpose(2, 0, 3, 1, 4)
    scores = np.where(causal | padding[:, None, None], -np.inf, query @ key.swapaxes(2, 3) / 2)
    oracle.assert_attention(run, "attention", scores)


class WithoutAscend(MsDispatchMode):
    """The kernel exists only there. This answers its call, which the monitor sees as it would on the device."""

    def __ms_dispatch__(self, func, args, kwargs=None):
        return (args[0] * 1,) * 4 if func.name == "FlashAttentionScore" else func(*args)


class Flash(nn.Cell):
    def construct(self, query, key, **options):
        return ops.flash_attention_score(query, key, key, 4, scalar_value=0.3, **options)


@pytest.mark.parametrize(
    ("layout", "mode"), [("BNSD", 0), ("BSH", 1), ("SBH", 2), ("BSND", 3), ("BNSD", 4), ("TND", 3)]
)
def test_flash_attention_score(recording, request, layout, mode):
    if mode in (0, 2):
        request.getfixturevalue("device")
    query, key, bias = normal(2, 4, 5, 8), normal(2, 2, 7, 8), normal(1, 4, 5, 7)
    mask, distance = RANDOM.random((2, 1, 5, 7)) < 0.3, np.arange(7) - np.arange(5)[:, None]
    hidden = [
        mask | (distance < -2) | (distance > 1),
        mask,
        distance > 0,
        distance > 2,
        (distance < 0) | (distance > 3),
    ]
    options = {"input_layout": layout, "sparse_mode": mode, "pre_tokens": 2, "next_tokens": 1}
    options["attn_mask"] = Tensor(mask if mode < 2 else np.triu(np.ones((2048, 2048), bool), 1))
    options |= {"actual_seq_qlen": (5, 10), "actual_seq_kvlen": (7, 14)} if layout == "TND" else {"real_shift": bias}
    scores = array(query) @ array(key).repeat(2, 1).swapaxes(2, 3) + (layout != "TND") * array(bias)

    def laid_out(tensor):
        values = tensor.asnumpy().transpose({"BNSD": (0, 1, 2, 3), "SBH": (2, 0, 1, 3)}.get(layout, (0, 2, 1, 3)))
        shape = (*values.shape[:2], -1) if "H" in layout else (-1, *values.shape[2:]) if "T" in layout else values.shape
        return Tensor(np.ascontiguousarray(values.reshape(shape)))

    with WithoutAscend():
        run, _ = record(recording, Flash(), laid_out(query), laid_out(key), **options)
    oracle.assert_attention(run, "attention", np.where(hidden[mode], -np.inf, 0.3 * scores))


class Core(nn.Cell):
    def construct(self, query, key):
        return query + key


def test_a_targets_first_two_inputs_are_q_and_k_and_large_calls_are_sampled(recording):
    query, key = normal(1100, 2, 2, 4), normal(1100, 2, 2, 4)
    run, _ = record(recording, Core(), query, key, config={"l2_targets": {"attention_hook": ["attention"]}})
    scores = np.einsum("qbhd,kbhd->bhqk", array(query), array(key)) / 2
    expected = oracle.attention(np.where(np.triu(np.ones((1100, 1100), bool), 1), -np.inf, scores))
    np.testing.assert_allclose(run.stats("attention_head").entropy, expected[:, 0], 0.02)


def test_attention_that_is_not_seen_is_named(recording):
    record(recording, Core(), normal(2, 3), normal(2, 3), gaps=1)
    assert recording.gaps()[0]["part"] == "attention of 'attention'"
