"""A small regression job that a test interferes with, step by step."""

import torch
import torch.nn.functional as F
from torch import nn


class Loop:
    def __init__(self, recording, config=None, make_optimizer=torch.optim.Adam, rules=(), **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
        self.optimizer = make_optimizer(self.model.parameters())
        self.teacher = torch.randn(16, 4) / 4
        self.monitor = recording.start(self.model, self.optimizer, config, rules=rules, **options)

    def backward(self, inputs=1.0, targets=1.0):
        """The arguments multiply the batch."""
        x = torch.randn(32, 16)
        loss = F.mse_loss(self.model(x * inputs), x @ self.teacher * targets)
        loss.backward()
        self.monitor.log(loss=loss)
        return loss

    def run(self, steps=1, **factors):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward(**factors)
            self.optimizer.step()
        return self

    def state(self):
        """Weights and moments."""
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        return [tensor.detach().clone() for tensor in (*self.model.parameters(), *moments)]

    def found(self):
        return [(incident.rule, incident.step) for incident in self.monitor.incidents]
