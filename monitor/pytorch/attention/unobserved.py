"""Which modules look like attention, and the list of those in which none could be read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from monitor.pytorch.compiled.regions import is_compiled
from monitor.recording.attention import ATTENTION_ATTRIBUTE, ATTENTION_CLASS
from monitor.recording.calls import Site
from monitor.recording.recorder import Recorder

UNKNOWN = "No known attention call ran inside (l2_targets can name a module whose first two inputs are q and k)"
_HIDDEN = "Hidden in compiled or scripted code"


def looks_like_attention(site: Site) -> bool:
    """By the name of its class; or by its own, unless it is a projection or one of torch's plain layers."""
    module = site.module
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    if ATTENTION_CLASS.search(str(module.original_name) if is_scripted else type(module).__name__):
        return True
    is_projection = "weight" in module._parameters or "in_features" in vars(module)
    is_plain = is_projection or type(module).__module__.startswith("torch.nn.")
    return not is_plain and bool(ATTENTION_ATTRIBUTE.fullmatch(site.name.rpartition(".")[2]))


class Unobserved:
    def __init__(self, recorder: Recorder, models: Sequence[nn.Module], sites: Iterable[Site]) -> None:
        self.candidates = dict.fromkeys(filter(looks_like_attention, sites))
        self.compiled: set[nn.Module] = set()
        """Modules that were handed to compiled code, where our hooks are silent."""
        self._recorder, self._models = recorder, models
        self._called: set[Site] = set()
        self._settled: set[Site] = set()
        self._reasons: dict[Site, str] = {}

    def note_call(self, site: Site, is_observed: bool) -> None:
        if site in self.candidates:
            self._called.add(site)
        if is_observed:
            self._settled.add(site)

    def add(self, reasons: Mapping[Site, str]) -> None:
        self._reasons.update(reasons)

    def tell(self, *, all_is_hidden: bool) -> None:
        """Names each module once, and none that was observed in another of its calls."""
        reasons = dict.fromkeys(self._hidden(all_is_hidden), _HIDDEN) | self._reasons
        new = {site: reason for site, reason in reasons.items() if site not in self._settled}
        self._settled.update(new)
        self._reasons, self.compiled = {}, set()
        if not new:
            return
        names = defaultdict(list)
        for site, reason in new.items():
            names[reason].append(_label(site))
        part = f"attention of {_label(next(iter(new)))}" + (f" and {len(new) - 1} more" if len(new) > 1 else "")
        self._recorder.notice(part, " ".join(f"{reason}: {', '.join(some)}." for reason, some in names.items()))

    def _hidden(self, all_is_hidden: bool) -> list[Site]:
        """The innermost ones."""
        if self._called.issuperset(self.candidates):
            return []
        roots = self.compiled.union(module for model in self._models for module in model.modules() if _hides(module))
        inside = {module for root in roots for module in root.modules()}
        hidden = [
            site for site in self.candidates if site not in self._called and (all_is_hidden or site.module in inside)
        ]
        modules = {site.module for site in hidden}
        return [site for site in hidden if len(modules.intersection(site.module.modules())) == 1]


def _hides(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or is_compiled(module)


def _label(site: Site) -> str:
    return repr(f"{site.vpp_stage}:{site.name}" if site.vpp_stage else site.name)
