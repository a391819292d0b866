import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import oracle

from dumps_to_tb import load_run

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def test_the_demo_names_the_attention_that_met_an_empty_document(tmp_path):
    command = [sys.executable, EXAMPLES / "demo.py", "--steps", "40", "--no-serve"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    (incident,) = load_run(tmp_path / "demo_output").incidents
    assert (incident.step, incident.phase, incident.name) == (38, "forward", "blocks.0.attention")
    assert "in blocks.0.attention" in printed
    assert "Call: Tensor.softmax" in printed and "demo.py:" in printed.partition("Source:")[2]
    assert list((tmp_path / "demo_output" / "events" / "rank0" / "grad_reduced").glob("events.out.tfevents.*"))


def test_fine_tuning_distilgpt2_matches_float64(recording, pretrained):
    from transformers import AutoModelForCausalLM

    from examples.finetune_distilgpt2 import MODEL, fine_tune, load_batches

    model = pretrained(AutoModelForCausalLM, MODEL, n_layer=2).train()
    plain, batches = copy.deepcopy(model), load_batches(steps=2, length=32)
    torch.manual_seed(1)
    config = {"output_dir": recording.directory, "feature_interval": 1, "ndigits": 10}
    fine_tune(model, torch.optim.AdamW(model.parameters(), lr=5e-5), batches, config)
    run = recording.finish()

    outputs, output_gradients = {}, {}
    for name, module in plain.named_modules():
        if not list(module.children()):

            def keep(_module, _args, output, name=f"{name}.output"):
                outputs[name] = output.detach().clone()
                output.register_hook(lambda gradient: output_gradients.update({name: gradient.clone()}))

            module.register_forward_hook(keep)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=5e-5)
    torch.manual_seed(1)
    for tokens in batches:
        optimizer.zero_grad()
        loss = plain(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        gradients, before = oracle.gradients(plain), oracle.weights(plain)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()

    def last(kind, names=None):
        return run.stats(kind, steps=1, names=names)

    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert run.incidents == []
    assert last("scalars", "loss").value.item() == pytest.approx(loss.item())
    oracle.assert_table(last("actv", outputs), outputs)
    oracle.assert_table(last("actv_grad", outputs), output_gradients)
    oracle.assert_table(last("grad_reduced"), gradients)
    oracle.assert_table(last("param_updated"), oracle.weights(plain))
    small = {name: p for name, p in plain.named_parameters() if p.numel() < 10**7}  # twice is enough for the embedding
    oracle.assert_table(last("param_origin", small), {name: before[name] for name in small})
    for key in ("exp_avg", "exp_avg_sq"):
        oracle.assert_table(last(key, small), {name: optimizer.state[p][key] for name, p in small.items()})
    for name, parameter in plain.named_parameters():
        change = np.linalg.norm(oracle.as_float64(parameter) - oracle.as_float64(before[name]))
        row = oracle.one_row(last("update"), name)
        assert row["norm"] == pytest.approx(change, rel=0.05 if row.sampled else 1e-5), name
    for row in last("linear_hook").query("name != 'lm_head'").itertuples():  # which is the embedding again
        matrix = oracle.as_float64(before[f"{row.name}.weight"])
        largest = np.linalg.eigvalsh(matrix.T @ matrix if len(matrix) > 768 else matrix @ matrix.T)[-1] ** 0.5
        assert (row.kernel_norm, row.sr) == pytest.approx((largest, np.linalg.norm(matrix) / largest), rel=0.01)
    for layer in range(2):
        name = f"transformer.h.{layer}.attn"
        query, key, _ = outputs[f"{name}.c_attn.output"].double().unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        scores = (query @ key.mT / 8).masked_fill(torch.ones(32, 32).triu(1).bool(), -torch.inf)
        oracle.assert_attention(run, name, scores, rtol=1e-3, step=1)
