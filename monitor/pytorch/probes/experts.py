"""The load of each expert in a mixture, from what it is called with, or else from its router's output."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monitor.pytorch.events import Update
from monitor.pytorch.measure import fetch, readable
from monitor.pytorch.nested import tensors_in
from monitor.pytorch.probe import Context, Probe
from monitor.recording.calls import Site, Visit
from monitor.recording.readings import Origin, Reading, Row

_TOP_K = ("top_k", "topk", "k", "num_experts_per_tok", "num_selected_experts", "moe_router_topk")
_ROUTER_WORDS = ("rout", "gate", "gating", "switch")


class _Router(NamedTuple):
    experts: int | None
    """None for a module that the config lists: its output tells."""
    parent: nn.Module | None
    pool: tuple[nn.Module, ...] = ()
    """The experts, where each is a module."""
    doubted: bool = False
    """A classifier with as many classes as the model has layers looks like a router, but runs after them."""


def _matrices(module: nn.Module) -> list[Tensor]:
    return [p for p in module.parameters() if not nn.parameter.is_lazy(p) and p.dim() == 2]


def _find_routers(parent: nn.Module) -> dict[nn.Module, _Router]:
    """A router has as many outputs as a sibling has like modules, or as the experts' stacked weights have slices."""
    children, found = dict(parent.named_children()), {}
    stacks = [
        p for m in (parent, *children.values()) for p in m.parameters(recurse=False) if not nn.parameter.is_lazy(p)
    ]
    counts = {len(weight) for weight in stacks if weight.dim() == 3}
    pools = [list(child.children()) for child in children.values() if isinstance(child, nn.ModuleList | nn.ModuleDict)]
    pools = [pool for pool in pools if len(pool) > 1 and _matrices(pool[0])]
    for name, child in children.items() if counts or pools else ():
        matrices = _matrices(child)
        if isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Embedding) or not 1 <= len(matrices) <= 2:
            continue
        outputs, inputs = matrices[-1].shape[0], matrices[0].shape[1]
        named = any(word in f"{name} {type(child).__name__}".lower() for word in _ROUTER_WORDS)
        pool = next((pool for pool in pools if len(pool) == outputs), None)
        if named and outputs > 1 and (pool or outputs in counts):
            found[child] = _Router(outputs, parent, tuple(pool or ()))
        elif pool and inputs != outputs and inputs == _matrices(pool[0])[0].shape[1]:
            found[child] = _Router(outputs, parent, tuple(pool), doubted=True)
    return found


def _top_k(*modules: nn.Module | None) -> int:
    values = (vars(module).get(name) for module in modules if module is not None for name in _TOP_K)
    return next((value for value in values if type(value) is int and value > 0), 1)


class ExpertLoad(Probe):
    part = "the load of experts"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        selection, sites = context.selection, context.inventory.sites
        found = {router: how for site in sites for router, how in _find_routers(site.module).items()}
        listed, by_name = selection.router_logits | selection.router_weights, {s.key: s.module for s in sites}
        self._routers = {s: found[s.module] for s in sites if s.module in found and s.key in selection.matrices}
        for site in sites:
            if site.key in listed:
                parent = by_name.get((site.vpp_stage, site.name.rpartition(".")[0]))
                self._routers[site] = found.get(site.module, _Router(None, parent))._replace(doubted=False)
        self._experts = {expert for router in self._routers.values() for expert in router.pool}
        self._fed: Counter[nn.Module] = Counter()
        """The tokens that each expert was called with in this step."""
        self._counts: dict[Site, tuple[Tensor, int]] = {}
        self._confirmed: set[Site] = set()

    def wanted(self) -> bool:
        return self.features.layer_features and bool(self._routers)

    def watches(self, site: Site) -> bool:
        return site in self._routers or site.module in self._experts

    def enter(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if visit.site.module in self._experts and visit.forward.micro_step is not None:
            inputs = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_nested]
            self._fed[visit.site.module] += inputs[0].shape[:-1].numel() if inputs else 0

    def leave(self, visit: Visit, output: Any) -> None:
        site, router = visit.site, self._routers.get(visit.site)
        if router is None:
            return
        if router.doubted and site not in self._confirmed and not self._fed.keys().isdisjoint(router.pool):
            del self._routers[site]
        elif visit.forward.micro_step is not None and (choice := self._choices(site, router, output)):
            self._confirmed.add(site)
            chosen, experts = choice
            counts = torch.zeros(experts + 1, device=chosen.device)
            # Not bincount, which waits for the device. A dropped token's index lies outside the experts.
            places = torch.where((chosen >= 0) & (chosen < experts), chosen, experts).flatten().long()
            counts = counts.scatter_add_(0, places, torch.ones_like(places, dtype=counts.dtype))[:experts]
            earlier, tokens = self._counts.get(site, (0, 0))
            self._counts[site] = (counts + earlier, tokens + chosen.numel() // chosen.shape[-1])

    def after_update(self, update: Update) -> None:
        rows = self.recorder.frame.rows
        for site, (counts, tokens) in self._counts.items():
            fed = [self._fed[expert] for expert in self._routers[site].pool]
            # What the experts were given is the truth, unless each gets the same: all tokens, or a padded share.
            if len(set(fed)) > 1 and max(fed) <= tokens:
                counts = torch.tensor(fed, dtype=counts.dtype)
            source, origin = fetch(torch.stack([counts / tokens, counts], 1)), Origin(site.vpp_stage)
            rows["expert_load"] += (
                Row(origin, site.path(f"expert_{i}"), Reading(source, i)) for i in range(len(counts))
            )
        self._counts.clear()
        self._fed.clear()

    @staticmethod
    def _choices(site: Site, router: _Router, output: Any) -> tuple[Tensor, int] | None:
        """The experts of each token, along the last axis: the router's own indices, or else its best scores."""
        tensors = [t.detach() for t in tensors_in(output) if readable(t) and t.dim() and t.numel() and not t.is_nested]
        scores = [t for t in tensors if t.is_floating_point() and t.shape[-1] == (router.experts or t.shape[-1])]
        experts = router.experts or max((t.shape[-1] for t in scores), default=0)
        for indices in (t for t in tensors if t.dtype in (torch.int32, torch.int64)):
            if experts and indices.dim() > 1 and indices.shape[-1] < experts:
                return indices, experts
        logits = next((t for t in scores if t.shape[-1] == experts), None)
        if logits is None or experts < 2:
            return None
        return logits.topk(min(_top_k(site.module, router.parent), experts), sorted=False).indices, experts
