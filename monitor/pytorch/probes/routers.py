"""msprobe's two measures of a mixture-of-experts router, for the modules that `l2_targets` lists."""

from __future__ import annotations

from typing import Any

import torch

from monitor.pytorch.events import Update
from monitor.pytorch.measure import fetch, readable, widened
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.probe import Probe
from monitor.pytorch.probes.spectrum import weight_matrix
from monitor.recording.calls import Site, Visit
from monitor.recording.readings import Origin, Reading, Row


class Routers(Probe):
    part = "routers"
    watches_every_step = False

    def wanted(self) -> bool:
        selection = self.context.selection
        return self.features.layer_features and bool(selection.router_logits or selection.router_weights)

    def watches(self, site: Site) -> bool:
        return site.key in self.context.selection.router_logits

    def leave(self, visit: Visit, output: Any) -> None:
        logits = next((tensor for tensor in tensors_in(output) if tensor.is_floating_point()), None)
        if self.recorder.features_due and logits is not None and readable(logits) and logits.numel():
            weights = widened(logits).softmax(-1)
            # Not xlogy: a logarithm of 0 inside it could set an NPU's overflow register.
            entropy = -(weights * weights.clamp_min(1e-30).log()).sum(-1).mean()
            row = Row(visit.origin, visit.site.name, Reading(fetch(entropy.reshape(1, 1))))
            visit.forward.frame.rows["moe_router_logit_hook"].append(row)

    def before_update(self, update: Update) -> None:
        if not (update.first and self.recorder.features_due):
            return
        for site in self.context.inventory.sites:
            matrix = weight_matrix(site.module) if site.key in self.context.selection.router_weights else None
            if matrix is not None and (count := min(matrix.shape)) > 1:
                experts = torch.nn.functional.normalize(widened(matrix if len(matrix) == count else matrix.T), dim=1)
                # The sum of all cosines, less those of each expert with itself.
                similarity = (experts.sum(0).square().sum() - experts.square().sum()) / (count * (count - 1))
                row = Row(Origin(site.vpp_stage), site.name, Reading(fetch(similarity.reshape(1, 1))))
                self.recorder.frame.rows["moe_router_weight_hook"].append(row)
