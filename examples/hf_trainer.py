"""Trains a small Llama on Python's manual with the Hugging Face Trainer, under the monitor. Downloads nothing.

Afterwards: tensorboard --logdir monitor_output
Run it again with --resume and more --steps, and the same run goes on.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from monitor.integrations.transformers import TrainerMonCallback

LENGTH = 64


def load_dataset():
    """Each byte is a token."""
    tokens = torch.tensor(list("\n".join(topics.values()).encode()))
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint")
    parser.add_argument("--config", help="a JSON or YAML file")
    options = parser.parse_args()
    set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    arguments = TrainingArguments(
        "trainer_output",
        max_steps=options.steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=2e-3,
        warmup_steps=10,
        logging_steps=10,
        save_steps=100,
        report_to="none",
    )
    callback = TrainerMonCallback(options.config, to_loggers=True)  # all that is about monitoring
    trainer = Trainer(model, arguments, train_dataset=load_dataset(), callbacks=[callback])
    trainer.train(resume_from_checkpoint=options.resume)
    print(f"Incidents: {len(callback.monitor.incidents)}")


if __name__ == "__main__":
    main()
