"""Which modules are compiled, and what the run is told about them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType

from torch import nn

from monitor.pytorch.compiled.tracing import Subgraphs, can_observe_graphs
from monitor.pytorch.hooks import never_compiled, without_our_hooks
from monitor.pytorch.inventory import Inventory
from monitor.pytorch.private import IN_GRAPHS, find, why_off
from monitor.recording.calls import Site
from monitor.recording.recorder import Recorder

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_TOO_LATE = (
    "torch.compile ignores hooks that are added after it compiled a module of the same class. Call monitor() before "
    "the first compiled call, or torch.compiler.reset() after monitor()."
)


def is_compiled(module: nn.Module) -> bool:
    forward = vars(module).get("forward") or getattr(type(module), "forward", None)
    is_wrapped = hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False)
    return is_wrapped or vars(module).get("_compiled_call_impl") is not None


def _role(site: Site) -> tuple[type, str]:
    return type(site.module), _NUMBER.sub("#", site.name)


class Regions:
    def __init__(self, recorder: Recorder, inventory: Inventory) -> None:
        self._recorder = recorder
        self._inventory = inventory
        self._sites = {site.module: site for site in inventory.sites}
        self.roots: set[Site] = set()
        """Modules that are compiled, with all inside them."""
        self.inside: set[Site] = set()
        """Those and what a graph has reported, with all their children."""
        self.touched: set[Site] = set()
        """Those, and all that they run in."""
        self.reported: set[Site] = set()
        """Modules that a graph has reported."""
        self.called: set[Site] = set()
        self._offered: set[Site] = set()
        self._judged: set[Site] = set()
        self._passed_over = Subgraphs.calls_passed_over

    @property
    def hides_a_model(self) -> bool:
        """Whether a model's own call is inside a graph, and not only its forward."""
        return any(not site.name for site in self.reported)

    def survey(self) -> bool:
        """Modules can be compiled at any time. True if more are than was known."""
        known = len(self.roots)
        for module in (module for model in self._inventory.models for module in model.modules()):
            if is_compiled(module) and (site := next(self._inside(module), None)):
                self.add(site)
        return len(self.roots) > known

    def add(self, root: Site) -> None:
        if root not in self.roots:
            self.roots.add(root)
            self._cover(root)
            self.touched.update(
                site
                for site in self._inventory.sites
                if site.vpp_stage == root.vpp_stage and root.name.startswith(site.path(""))
            )

    def note_call_under_dynamo(self, site: Site) -> None:
        """The module's hooks run eagerly, and dynamo is about to be offered its forward."""
        if site in self._offered:
            return
        self._offered.add(site)
        self.called.add(site)
        self.touched.add(site)
        forward = getattr(site.module.forward, "__func__", None)
        is_passed_over = find("torch._dynamo.trace_rules.check", lambda _: False)
        if not (isinstance(forward, FunctionType) and is_passed_over(forward.__code__)):
            self.add(site)
        elif not any(without_our_hooks(site.module).values()):
            # Dynamo passes over torch's own modules here, unless they have hooks. Ours are not to change that.
            never_compiled(forward, callees=False)

    def note_report(self, site: Site, callers: Iterable[Site]) -> None:
        self.reported.add(site)
        self.called.add(site)
        self.touched.update(callers)
        if site not in self.inside:
            self._cover(site)

    def twins_of(self, sites: Collection[Site]) -> list[Site]:
        """The same modules in other blocks. Blocks share a graph, and it has the hooks of the first that ran."""
        roles = set(map(_role, sites))
        return [site for site in self._inventory.sites if site in self.inside and _role(site) in roles]

    def explain(self, wanted: Collection[Site], left_out: Iterable[str]) -> None:
        """After a step with a backward. `wanted` are the modules whose calls a graph should report."""
        if not (self.roots or self.reported):
            return
        for part in left_out:
            self._recorder.notice(f"{part} inside compiled code", "A graph hides the calls that this needs.")
        if Subgraphs.calls_passed_over > self._passed_over:
            self._judged |= self.roots
            reason = "Such as those of torch.cond, nested_compile_region or an autograd function: they cannot report."
            self._recorder.notice("activations inside compiled subgraphs", reason)
        for root in sorted(self.roots - self._judged, key=lambda site: site.key):
            inside = [site for site in self._inside(root.module) if site in wanted]
            inside = [site for site in inside if site is not root] or inside
            if not self.called.isdisjoint(inside):
                self._judged.add(root)
            elif any(_was_trained(site) for site in inside):
                self._judged.add(root)
                finding = f"The graph of {root.name or 'the model'} reported no module call."
                self.notice_missing("activations inside compiled code", finding)

    def notice_missing(self, part: str, finding: str) -> None:
        remedy = _TOO_LATE if can_observe_graphs() else why_off(IN_GRAPHS) or "This torch cannot report from a graph."
        self._recorder.notice(part, f"{finding} {remedy}")

    def _cover(self, root: Site) -> None:
        sites = list(self._inside(root.module))
        self.inside.update(sites)
        self.touched.update(sites)

    def _inside(self, module: nn.Module) -> Iterator[Site]:
        return (self._sites[inner] for inner in module.modules() if inner in self._sites)


def _was_trained(site: Site) -> bool:
    return any(parameter.grad is not None for parameter in site.module.parameters())
