import pytest
import torch
import torch.nn.functional as F
import transformers
from support.models import Lambda, sgd
from torch import nn


class LinearAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.attn_dropout = nn.Linear(8, 8), nn.Dropout(0.1)

    def forward(self, x):
        return self.attn_dropout(self.c_attn(x).relu() @ (x.relu().mT @ x)) / 100


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = nn.Linear(8, 8)

    def forward(self, x):
        return F.scaled_dot_product_attention(self.attn(x), x, x)


class OuterAttention(nn.Sequential):
    pass


def train(recording, model, call=None, gaps=0, **options):
    optimizer = sgd(model)
    recording.start(model, optimizer, {"feature_interval": 2}, **options)
    for _ in range(3):
        optimizer.zero_grad()
        (call or model)(torch.randn(2, 5, 8)).square().mean().backward()
        optimizer.step()
    return recording.finish(gaps)


@pytest.mark.parametrize("first_step", [0, 7])
def test_the_innermost_ones_are_listed_once_at_the_first_step(recording, caplog, first_step):
    model = Lambda(
        lambda self, x: self.self_attn(self.seen(self.wrapped(self.plain(x)))),
        plain=LinearAttention(),
        wrapped=OuterAttention(LinearAttention()),
        seen=OuterAttention(SelfAttention()),
        self_attn=Lambda(lambda self, x: x.cumsum(1)),
        unused=LinearAttention(),
    )
    run = train(recording, model, gaps=1, start_iteration=first_step)
    (gap,) = recording.gaps()
    assert gap["first_step"] == first_step
    assert gap["reason"].endswith(": 'plain', 'wrapped.0', 'self_attn'.")
    assert caplog.text.count(gap["reason"]) == 1
    assert list(run.stats("attention_hook").step) == ([0, 2] if first_step == 0 else [8])


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("way", ["wrapped", "in place", "scripted"])
def test_attention_in_a_compiled_block_is_listed(recording, way):
    block = nn.Sequential(OuterAttention(SelfAttention()))
    if way == "in place":
        block = Lambda(lambda self, x: self.inner(x), inner=block[0])
        block.compile(backend="eager")
    else:
        block = torch.jit.script(block) if way == "scripted" else torch.compile(block, backend="eager")
    model = nn.Sequential(SelfAttention(), block)
    recording.start(model, optimizer := sgd(model))
    model(torch.randn(2, 5, 8)).sum().backward()
    optimizer.step()
    recording.monitors[0].close()
    (gap,) = (gap for gap in recording.gaps() if gap["part"].startswith("attention of"))
    assert gap["reason"] == f"Hidden in compiled or scripted code: '1.{'inner' if way == 'in place' else 0}.0'."
    torch.compiler.reset()


def test_attention_in_a_compiled_model_is_listed(recording):
    model = nn.Sequential(SelfAttention(), SelfAttention())
    recording.start(model, optimizer := sgd(model))
    torch.compile(lambda x: model(x).sum(), backend="eager")(torch.randn(2, 5, 8)).backward()
    optimizer.step()
    recording.monitors[0].close()
    assert "attention of '0' and 1 more" in [gap["part"] for gap in recording.gaps()]
    torch.compiler.reset()


def test_a_target_that_is_read_by_its_inputs_is_not_listed(recording):
    model = Lambda(
        lambda self, x: self.attn(x, x), attn=Lambda(lambda self, q, k: self.core(q), core=LinearAttention())
    )
    monitor = recording.start(model, config={"l2_targets": {"attention_hook": ["attn"]}})
    model(torch.randn(2, 3, 4, 8))
    monitor.step()
    assert list(recording.finish().stats("attention_hook").name) == ["attn"]


def test_a_frozen_encoder_on_its_fast_path_is_not_listed(recording):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(False).eval()
    train(recording, nn.Sequential(OuterAttention(encoder), nn.Linear(8, 1)))


@pytest.mark.parametrize("family", ["t5", "bart", "vit", "gpt_neo", "bloom"])
def test_hugging_face_models_have_nothing_to_list(recording, family):
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {
        "t5": {"d_ff": 16, "d_kv": 8, "num_decoder_layers": 1},
        "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
        "vit": {"image_size": 32, "intermediate_size": 16},
        "gpt_neo": {"attention_types": [[["local"], 1]], "num_layers": 1},
        "bloom": {},
    }[family]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)).train()
    monitor, tokens = recording.start(model), torch.randint(64, (2, 6))
    options = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    model(torch.randn(2, 3, 32, 32) if family == "vit" else tokens, **options)
    monitor.step()
    assert len(recording.finish().stats("attention_hook")) == (3 if options else 1)
