"""Real dumps for the readers' tests, and the commands that read them."""

import json

import torch
from torch import nn
from typer.testing import CliRunner

from dumps_to_tb.cli import app
from monitor import PrecisionDebugger


def trainermon(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def answer(*arguments):
    """The command's JSON, which has to be strict and to agree with the exit status."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    result = trainermon(*arguments, "--json")
    assert result.exit_code != 2, result.stderr
    content = json.loads(result.stdout, parse_constant=refuse)
    assert result.exit_code == bool(content.get("first") or content.get("incidents"))
    return content


def dump(path, run, model=None, *, task="statistics", level="L1", steps=1, **options):
    """Calls `run(step)` under the debugger."""
    debugger = PrecisionDebugger({"task": task, "level": level, "dump_path": path, task: options})
    for step in range(steps):
        debugger.start(model)
        try:
            run(step)
        finally:
            debugger.stop()
        debugger.step()
    return path


def entry_file(path, step=0):
    (found,) = path.glob(f"step{step}/*/dump.json")
    return found


def as_msprobe_records(path):
    """Takes out what only we write, so that Max, Min, Mean and Norm have to do."""

    def plain(value):
        return {key: item for key, item in value.items() if key not in ("nans", "infs", "parameter", "format_version")}

    for file in path.rglob("dump.json"):
        file.write_text(json.dumps(json.loads(file.read_text(), object_hook=plain), indent=1))
    return path


class Net(nn.Module):
    def __init__(self, between=lambda hidden: hidden, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.fc1, self.act, self.drop = nn.Linear(8, 32), nn.GELU(), nn.Dropout(dropout)
        self.fc2, self.norm, self.fc3 = nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4)
        self.between = between
        self.batch, self.labels = torch.randn(16, 8), torch.randint(0, 4, (16,))

    def forward(self, batch):
        hidden = self.between(self.drop(self.act(self.fc1(batch))))
        return self.fc3(self.norm(hidden + self.fc2(hidden)))

    def loss(self):
        return nn.functional.cross_entropy(self(self.batch.to(self.fc1.weight.dtype)).float(), self.labels)


def transformer(name, attention="eager"):
    """A tiny random model of the transformers library, whose `loss()` runs a padded batch."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}
    model_class, own = {
        "gpt2": (transformers.GPT2LMHeadModel, {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
        "llama": (transformers.LlamaForCausalLM, {"intermediate_size": 64}),
        "bert": (transformers.BertForMaskedLM, {"intermediate_size": 64}),
        "t5": (transformers.T5ForConditionalGeneration, {"d_ff": 64, "d_kv": 8, "decoder_start_token_id": 0}),
    }[name]
    model = model_class(model_class.config_class(**sizes, **own, attn_implementation=attention)).eval()
    tokens, mask = torch.randint(1, 64, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[1, 8:] = 0
    model.loss = lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss
    return model


def trained(path, model, *, autocast=False, optimizer=None, **options):
    def run(step):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model.loss()
        loss.backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return dump(path, run, model, **options)
