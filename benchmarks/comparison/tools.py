"""What watches a job. Each tool's `end_step` returns when the step is in its files, as far as the tool allows."""

import json
import os
from functools import partial
from pathlib import Path

import torch

SAME_STATISTICS = {
    **dict.fromkeys(("xy_distribution", "wg_distribution", "param_distribution", "mv_distribution"), True),
    "ops": ["norm", "min", "max", "mean", "zeros", "nans"],
    "step_count_per_record": 1000,
    "format": "csv",
}
"""One config for us and msprobe. The hand-written hook takes the same of the same tensors."""
FIRST_STEP = 47
"""After three steps of warm-up comes a feature step, so that even a short run has one."""


class Plain:
    def __init__(self, job, directory):
        self.job = job

    def end_step(self, loss):
        pass

    def close(self):
        """Returns what else there is to tell."""
        return {}


class Ours(Plain):
    def __init__(self, config, job, directory, first_step=FIRST_STEP):
        from monitor import TrainerMon

        self.monitor = TrainerMon(config | {"output_dir": directory})
        self.monitor.monitor(job.model, job.optimizer, start_iteration=first_step)

    def end_step(self, loss):
        self.monitor.log(loss=loss)
        self.monitor.flush()

    def close(self):
        latest = self.monitor.latest()
        self.monitor.close()
        scalars = {row["name"]: row["value"] for row in latest.get("scalars", ())}
        rows = {kind: len(own) for kind, own in latest.items()}
        return {"incidents": len(self.monitor.incidents), "overhead": scalars.get("overhead"), "rows": rows}


def only_our_hooks(job, directory):
    """Activations and their gradients are measured and named, and neither checked nor written."""
    from monitor.diagnosis import RULE_NAMES

    return Ours({"xy_distribution": True, "format": "api", "rules": dict.fromkeys(RULE_NAMES, False)}, job, directory)


class Msprobe(Plain):
    def __init__(self, job, directory):
        os.environ["MONITOR_OUTPUT_DIR"] = directory
        from msprobe.pytorch import TrainerMon

        config = Path(directory).with_suffix(".json")
        config.write_text(json.dumps(SAME_STATISTICS))
        self.monitor = TrainerMon(str(config), params_have_main_grad=False)
        self.monitor.set_monitor(job.model, job.optimizer)


class WandbWatch(Plain):
    """Histograms of the weights and their gradients. It cannot record activations or optimizer state."""

    def __init__(self, job, directory):
        import wandb

        # Its system monitor would look for a cloud's metadata server.
        off = dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git"), True)
        self.run = wandb.init(dir=directory, mode="offline", settings=wandb.Settings(**off, console="off", silent=True))
        self.run.watch(job.model, log="all", log_freq=1)

    def end_step(self, loss):
        self.run.log({"loss": loss.item()})

    def close(self):
        self.run.finish()
        return {}


class _ModuleHooks(Plain):
    """Calls `see` with each input and output of each module, and with its gradient."""

    def __init__(self, job, directory):
        self.job = job
        for name, module in job.model.named_modules():
            module.register_forward_hook(partial(self.hook, f"{name}.input", f"{name}.output"))

    def hook(self, input_name, output_name, module, inputs, output):
        for name, tensors in ((input_name, inputs), (output_name, output if type(output) is tuple else (output,))):
            for tensor in tensors:
                if isinstance(tensor, torch.Tensor):
                    self.see(name, tensor.detach())
                    if tensor.requires_grad:
                        tensor.register_hook(partial(self.see, f"{name}.grad"))


class SumHook(_ModuleHooks):
    def see(self, name, tensor):
        tensor.sum()


class HandWritten(_ModuleHooks):
    def __init__(self, job, directory):
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(job, directory)
        self.writer, self.step = SummaryWriter(directory), 0
        job.optimizer.register_step_pre_hook(self.before_update)

    def see(self, name, tensor):
        x = tensor.float()
        values = (x.norm(), x.min(), x.max(), x.mean(), (x.abs() < 1e-8).sum() / x.numel(), x.isnan().sum())
        for op, value in zip(SAME_STATISTICS["ops"], values, strict=True):
            self.writer.add_scalar(f"{name}/{op}", value.item(), self.step)

    def before_update(self, *_):
        for name, parameter in self.job.model.named_parameters():
            self.see(f"{name}.before", parameter.detach())
            self.see(f"{name}.grad", parameter.grad)

    def end_step(self, loss):
        for name, parameter in self.job.model.named_parameters():
            self.see(f"{name}.after", parameter.detach())
            for key in ("exp_avg", "exp_avg_sq"):
                self.see(f"{name}.{key}", self.job.optimizer.state[parameter][key])
        self.writer.flush()
        self.step += 1

    def close(self):
        self.writer.close()
        return {}


TOOLS = {
    "plain": Plain,
    "ours": partial(Ours, {}),
    "ours, same": partial(Ours, SAME_STATISTICS),
    "ours, activations": partial(Ours, {"xy_distribution": True}),
    "ours, hooks": only_our_hooks,
    "ours, 2%": partial(Ours, {"overhead_budget": 0.02}),
    "ours, 25%": partial(Ours, {"overhead_budget": 0.25}),
    "sum()": SumHook,
    "SummaryWriter": HandWritten,
    "msprobe": Msprobe,
    "wandb": WandbWatch,
}
