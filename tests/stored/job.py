"""The jobs whose output is stored. Each writes into the current directory, and returns what its files should hold."""

import torch
from torch import nn

from monitor import PrecisionDebugger, TrainerMon


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.offset = nn.Linear(4, 3), 10.0

    def forward(self, x):
        return torch.sqrt(self.fc(x) + self.offset)


def batch(step):
    return torch.sin(torch.arange(8.0) * (step + 1)).view(2, 4)


def numbers(tensor):
    values = tensor.detach().double()
    return {"norm": values.norm().item(), "min": values.min().item(), "max": values.max().item()}


def run():
    """Two launches: steps 0 to 2, then 2 to 4 with the monitor's state alone. At 4, sqrt meets a negative number."""
    rows = {}

    def launch(steps, checkpoint=None, **config):
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        alert = {"rules": [{"rule_name": "AnomalyNan"}], "dump": True}
        with TrainerMon({"output_dir": "output", "alert": alert, **config}).monitor(model, optimizer) as monitor:
            if checkpoint:
                monitor.load_state_dict(checkpoint)
            for step in steps:
                checkpoint = monitor.state_dict() if step == 2 else checkpoint
                model.offset = -10.0 if step == 4 else 10.0
                optimizer.zero_grad()
                output = model(batch(step))
                output.sum().backward()
                monitor.log(loss=output.sum())
                optimizer.step()
                tensors = {
                    ("actv", ".output"): output,
                    ("grad_reduced", "fc.weight"): model.fc.weight.grad,
                    ("param_updated", "fc.bias"): model.fc.bias,
                    ("exp_avg", "fc.weight"): optimizer.state[model.fc.weight]["exp_avg"],
                }
                rows.update({(*key, step): numbers(tensor) for key, tensor in tensors.items()})
        return checkpoint

    state = launch(range(3), format="tensorboard")
    torch.save(state, "state.pt")
    launch(range(2, 5), state)
    incidents = [
        {"rule": "state_reset", "step": 2, "phase": "update"},
        {"rule": "non_finite", "step": 4, "phase": "forward", "name": "", "op": "Torch.sqrt"},
    ]
    return {"rows": [[*key, values] for key, values in rows.items()], "incidents": incidents}


def dump():
    model, debugger = Net(), PrecisionDebugger(task="tensor", level="mix", dump_path="output")
    model.offset, x = 0.0, batch(0)
    debugger.start(model)
    model(x).sum().backward()
    debugger.close()
    hidden = model.fc(batch(0))
    tensors = [
        ["Module.fc.Linear.forward.0", "input.0", batch(0).tolist()],
        ["Module.fc.Linear.forward.0", "output.0", hidden.tolist()],
        ["Torch.sqrt.0.forward", "output.0", hidden.sqrt().tolist()],
    ]
    return {"tensors": tensors, "incidents": [{"phase": "forward", "name": "Torch.sqrt.0.forward"}]}


def debug():
    debugger = PrecisionDebugger(task="tensor", level="debug", dump_path="output")
    debugger.save(batch(0).bfloat16(), "batch")
    debugger.close()
    return {"tensors": [["batch.0.debug", "output", batch(0).bfloat16().tolist()]], "incidents": []}


def grad_probe():
    model = Net()
    debugger = PrecisionDebugger({"task": "grad_probe", "dump_path": "output", "grad_probe": {"grad_level": "L2"}})
    debugger.monitor(model)
    model(batch(0)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    debugger.close()
    return {"rows": {name: numbers(parameter.grad) for name, parameter in model.named_parameters()}}
