"""Fine-tunes pretrained distilgpt2 on Python's manual under the monitor. Downloads the model (350 MB) once.

Afterwards: tensorboard --logdir monitor_output
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from monitor import TrainerMon

MODEL = "distilbert/distilgpt2"


def load_batches(steps, batch=2, length=96):
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids)
    starts = torch.randint(len(tokens) - length, (steps, batch, 1))
    return tokens[starts + torch.arange(length)]


def fine_tune(model, optimizer, batches, config=None):
    with TrainerMon(config).monitor(model, optimizer):  # the only line that is about monitoring
        for step, tokens in enumerate(batches):
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--config", help="a JSON or YAML file")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    fine_tune(model, optimizer, load_batches(options.steps), options.config)


if __name__ == "__main__":
    main()
