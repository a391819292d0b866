"""Models with data that they can learn. Text is Python's manual; the other data is drawn from a fixed teacher."""

from collections import OrderedDict
from functools import cache, partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from .job import Job

BYTES, LENGTH, WIDTH = 128, 32, 48


def sequence(**layers):
    return nn.Sequential(OrderedDict(layers))


def cross_entropy(model, inputs, targets):
    logits = model(inputs)
    return F.cross_entropy(getattr(logits, "logits", logits).float().flatten(0, -2), targets.flatten())


def squared_error(model, inputs, targets):
    return F.mse_loss(model(inputs.to(next(model.parameters()).dtype)).float(), targets)


def vectors(outputs=4):
    teacher = nn.Sequential(nn.Linear(20, 32), nn.Tanh(), nn.Linear(32, outputs)).requires_grad_(False)

    def draw(size=32):
        inputs = torch.randn(size, 20)
        return inputs, 4 * teacher(inputs).float() + 0.2 * torch.randn(size, outputs)

    return draw


def images(noise=2.0):
    shapes = F.interpolate(torch.randn(6, 3, 4, 4), size=12, mode="bilinear")

    def draw(size=16):
        labels = torch.randint(6, (size,))
        return shapes[labels] + noise * torch.randn(size, 3, 12, 12), labels

    return draw


@cache
def manual():
    return " ".join(" ".join(topics.values()).split())


@cache
def _bytes():
    return torch.tensor(list(manual().encode("ascii", "replace")))


def windows(tokens, size, length):
    return tokens[torch.randint(len(tokens) - length, (size, 1)) + torch.arange(length)]


def text(size=8, length=LENGTH):
    tokens = windows(_bytes(), size, length + 1)
    return tokens[:, :-1], tokens[:, 1:]


def masked_text(size=8, length=LENGTH):
    tokens = windows(_bytes(), size, length)
    hidden = torch.rand(tokens.shape) < 0.2
    hidden[:, 0] = True
    return tokens.masked_fill(hidden, 1), tokens.masked_fill(~hidden, -100)


def mlp():
    model = sequence(
        fc1=nn.Linear(20, 64), act1=nn.ReLU(), fc2=nn.Linear(64, 64), act2=nn.ReLU(), head=nn.Linear(64, 4)
    )
    return Job(model, vectors(), squared_error, 2e-3, "fc2", "head")


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.relu(self.up(self.norm(x))))


def residual_mlp():
    blocks = nn.Sequential(*(Residual(40) for _ in range(3)))
    model = sequence(stem=nn.Linear(20, 40), blocks=blocks, norm=nn.LayerNorm(40), head=nn.Linear(40, 1))
    return Job(model, vectors(outputs=1), squared_error, 1e-3, "blocks.1.up", "head")


def conv():
    def stage(inputs, outputs):
        return sequence(conv=nn.Conv2d(inputs, outputs, 3, 2, 1), norm=nn.BatchNorm2d(outputs), act=nn.ReLU(True))

    model = sequence(a=stage(3, 12), b=stage(12, 24), c=stage(24, 24), flat=nn.Flatten(), head=nn.Linear(96, 6))
    return Job(model, images(), cross_entropy, 2e-3, "b.conv", "head")


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic", num_labels=6
    )
    model = transformers.ResNetForImageClassification(config)
    return Job(
        model, images(1.0), cross_entropy, 1e-3, "resnet.encoder.stages.1.layers.0.layer.0.convolution", "classifier.1"
    )


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(BYTES, 24), cell(24, WIDTH, batch_first=True)
        self.mix, self.act, self.head = nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, BYTES)

    def forward(self, tokens):
        return self.head(self.act(self.mix(self.rnn(self.embedding(tokens))[0])))


def lstm():
    return Job(Recurrent(nn.LSTM), text, cross_entropy, 5e-3, "mix", "head")


def gru():
    return Job(Recurrent(nn.GRU), text, cross_entropy, 3e-3, "mix", "head")


class Attention(nn.Module):
    """Written by hand, with -inf in its mask. Token 0 is padding."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, mask):
        q, k, v = (part(x).unflatten(-1, (4, -1)).transpose(1, 2) for part in (self.query, self.key, self.value))
        weights = (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Mixture(nn.Module):
    top_k = 1

    def __init__(self, experts=8):
        super().__init__()
        self.chooser = nn.Linear(WIDTH, experts)
        self.pool = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(experts))

    def forward(self, x):
        weights = self.chooser(x).softmax(-1)
        best, chosen = weights.max(-1)
        load = F.one_hot(chosen, len(self.pool)).flatten(0, -2).float().mean(0)
        self.imbalance = len(self.pool) * (load * weights.flatten(0, -2).mean(0)).sum()
        result = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            result[chosen == index] = self.pool[index](x[chosen == index]).to(x.dtype)
        return result * best[..., None]


class Transformer(nn.Module):
    def __init__(self, feed_forward):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norm1, self.attention, self.feed_forward = nn.LayerNorm(WIDTH), Attention(), feed_forward
        self.norm2, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES)

    def forward(self, tokens):
        length = tokens.shape[1]
        visible = torch.ones(length, length).tril() * (tokens != 0)[:, None, None, :]
        x = self.tokens(tokens) + self.positions(torch.arange(length))
        x = x + self.attention(self.norm1(x), visible.log())
        return self.head(self.norm2(x + self.feed_forward(x)))


def transformer():
    return Job(Transformer(Residual(WIDTH)), text, cross_entropy, 3e-3, "feed_forward.up", "head")


def mixture():
    def loss(model, inputs, targets):
        return cross_entropy(model, inputs, targets) + job.balance * model.feed_forward.imbalance

    job = Job(Transformer(Mixture()), text, loss, 3e-3, "attention.value", "head")
    job.balance, job.router = 0.02, "feed_forward.chooser"
    return job


_TOKENS = {"vocab_size": BYTES, "bos_token_id": 2, "eos_token_id": 2, "use_cache": False}
_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96, **_TOKENS}


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=WIDTH, n_head=4, n_positions=LENGTH, **_TOKENS)
    model = transformers.GPT2LMHeadModel(config)
    return Job(model, text, cross_entropy, 1e-3, "transformer.h.0.mlp.c_proj", "lm_head", clip=1.0)


def llama():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **_SIZES))
    return Job(model, text, cross_entropy, 2e-3, "model.layers.0.mlp.down_proj", "lm_head", clip=1.0)


def bert():
    model = transformers.BertForMaskedLM(transformers.BertConfig(max_position_embeddings=LENGTH, **_SIZES))
    layer, head = "bert.encoder.layer.0.output.dense", "cls.predictions.transform.dense"
    return Job(model, masked_text, cross_entropy, 1e-3, layer, head, clip=1.0)


def _hugging_face_mixture(model):
    def loss(model, inputs, targets):
        output = model(inputs, output_router_logits=True)
        return F.cross_entropy(output.logits.float().flatten(0, 1), targets.flatten()) + job.balance * output.aux_loss

    job = Job(model, text, loss, 2e-3, "model.layers.0.self_attn.o_proj", "lm_head")
    job.balance, job.router = 0.02, "model.layers.0.mlp.gate"
    return job


def mixtral():
    config = transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=8, **_SIZES | {"num_hidden_layers": 1})
    return _hugging_face_mixture(transformers.MixtralForCausalLM(config))


def wide_mlp():
    def block():
        return sequence(up=nn.Linear(48, 128), act=nn.ReLU(), drop=nn.Dropout(0.05), down=nn.Linear(128, 48))

    model = sequence(stem=nn.Linear(20, 48), a=block(), norm=nn.RMSNorm(48), b=block(), head=nn.Linear(48, 2))
    return Job(model, vectors(outputs=2), squared_error, 1e-3, "a.up", "head")


def regnet():
    config = transformers.RegNetConfig(
        embedding_size=16, hidden_sizes=[24, 32], depths=[1, 1], groups_width=8, layer_type="x", num_labels=6
    )
    model = transformers.RegNetForImageClassification(config)
    layer = "regnet.encoder.stages.1.layers.0.layer.0.convolution"
    return Job(model, images(1.0), cross_entropy, 1e-3, layer, "classifier.1")


def deep_lstm():
    return Job(Recurrent(partial(nn.LSTM, num_layers=2, dropout=0.1)), text, cross_entropy, 4e-3, "mix", "head")


def qwen2():
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(num_key_value_heads=1, **_SIZES))
    return Job(model, text, cross_entropy, 1.5e-3, "model.layers.0.mlp.down_proj", "lm_head", clip=1.0)


def electra():
    config = transformers.ElectraConfig(embedding_size=32, max_position_embeddings=LENGTH, **_SIZES)
    layer, head = "electra.encoder.layer.0.output.dense", "generator_predictions.dense"
    return Job(transformers.ElectraForMaskedLM(config), masked_text, cross_entropy, 1e-3, layer, head, clip=1.0)


def olmoe():
    sizes = _SIZES | {"num_hidden_layers": 1, "intermediate_size": 32}
    return _hugging_face_mixture(
        transformers.OlmoeForCausalLM(transformers.OlmoeConfig(num_experts=12, num_experts_per_tok=3, **sizes))
    )


def _pretrained_tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return torch.tensor(tokenizer(manual(), add_special_tokens=False, verbose=False).input_ids), tokenizer


def distilgpt2():
    tokens, _ = _pretrained_tokens("distilbert/distilgpt2")

    def draw(size=2, length=32):
        chosen = windows(tokens, size, length + 1)
        return chosen[:, :-1], chosen[:, 1:]

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return Job(model, draw, cross_entropy, 5e-5, "transformer.h.2.mlp.c_proj", "lm_head", clip=1.0)


def distilbert():
    """Tells real passages, padded to one length, from shuffled ones."""
    tokens, tokenizer = _pretrained_tokens("distilbert/distilbert-base-uncased")

    def draw(size=4, length=24):
        chosen, labels = windows(tokens, size, length), torch.randint(2, (size,))
        chosen = torch.where(labels[:, None] == 1, chosen[:, torch.randperm(length)], chosen)
        chosen[:, 0] = tokenizer.cls_token_id
        return chosen * (torch.arange(length) < torch.randint(length // 2, length + 1, (size, 1))), labels

    def loss(model, inputs, targets):
        return model(inputs, attention_mask=inputs != 0, labels=targets).loss

    model = transformers.AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    return Job(model, draw, loss, 3e-5, "distilbert.transformer.layer.2.ffn.lin2", "classifier", clip=1.0)


SMALL = (mlp, residual_mlp, conv, resnet, lstm, gru, transformer, gpt2, llama, bert, mixture, mixtral)
NUMERIC = (mlp, conv, residual_mlp, resnet)
TEXT = (lstm, gru, transformer, gpt2, llama)
TRANSFORMERS = (transformer, gpt2, llama, bert)
MIXTURES = (mixture, mixtral)
PRETRAINED = (distilgpt2, distilbert)

HELD_OUT = {residual_mlp: wide_mlp, resnet: regnet, gru: deep_lstm, llama: qwen2, bert: electra, mixtral: olmoe}
"""The thresholds were set on `SMALL`, with seeds 0 to 2. Each of these takes the scenarios of one of those."""


def with_held_out(models):
    return (*models, *(HELD_OUT[model] for model in models if model in HELD_OUT))
