"""The order in which a run's modules are called, and so that of its layers."""

from __future__ import annotations

from dumps_to_tb.index.followed import RunState
from dumps_to_tb.layers import Module, forward, parse


def layers_of(run: RunState, kind: str) -> list[str]:
    """Of all ranks, in forward order."""
    recorded = run.rows.layers.get(kind, [])
    is_backward = kind == "actv_grad" or (kind == "grad_unreduced" and run.rows.has_micro_steps(kind))
    return forward(kind, tuple(recorded[::-1] if is_backward else recorded), modules_of(run))


def modules_of(run: RunState) -> tuple[Module, ...]:
    """Of all ranks, which differ under pipeline parallelism. Without a description, the activations tell."""

    def called() -> tuple[Module, ...]:
        latest = {one.process.rank: one.execution_order for one in run.files.descriptions if one.execution_order}
        orders = {id(order): order for _, order in sorted(latest.items())}  # equal ones are one object
        described = [module for order in orders.values() for module in order]
        return tuple(dict.fromkeys(described or (parse("actv", one)[:2] for one in run.rows.layers.get("actv", ()))))

    return run.rows.remembered("modules", called)
