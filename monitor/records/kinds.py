"""The kinds of row that a run holds, and the columns that each has."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

TENSOR_OPS = ("norm", "min", "max", "mean", "zeros", "nans", "infs")
"""What one pass over a tensor yields, in the order of a kernel's output row."""

COUNT_OPS = frozenset({"nans", "infs", "sampled", "optimizer", "new_state"})
KEY_COLUMNS = ("vpp_stage", "step", "micro_step", "call", "head")
HISTOGRAM_PREFIX = "histogram_"
VITALS = OWN_GRAD_NORM, WEIGHTS_DIGEST, OWN_TIME = ("own_grad_norm", "weights_digest", "own_time")
"""The scalars by which the ranks of a job are compared."""


@dataclass(frozen=True)
class Kind:
    values: tuple[str, ...] = TENSOR_OPS
    keys: tuple[str, ...] = ()
    """Key columns besides `vpp_stage` and `step`."""
    suffix: str = ""
    """What msprobe adds to the name in files and tags."""

    @property
    def describes_tensors(self) -> bool:
        return self.values[: len(TENSOR_OPS)] == TENSOR_OPS


_PER_CALL = ("micro_step", "call")
_ATTENTION = ("entropy", "softmax_max", "max_logit")

KINDS = {
    "actv": Kind(keys=_PER_CALL),
    "actv_grad": Kind(keys=_PER_CALL),
    "grad_unreduced": Kind(),  # gains `micro_step` where each micro-batch is recorded
    "grad_reduced": Kind(),
    "grad_carried": Kind(),
    "param_origin": Kind(),
    "param_updated": Kind(),
    "update": Kind((*TENSOR_OPS, "ratio", "sampled", "lr", "optimizer", "new_state")),
    "buffer": Kind(),
    "other": Kind(),  # msprobe's name for momentum-gradient agreement
    "cc": Kind(keys=("call",)),  # communication, which msprobe has in its `other` files
    "adam_update": Kind(),
    "adam_ratio": Kind(),
    "linear_hook": Kind(("sr", "kernel_norm"), suffix=".linear"),
    "attention_hook": Kind(_ATTENTION, _PER_CALL, ".attention"),
    "attention_head": Kind(_ATTENTION, (*_PER_CALL, "head"), ".attention"),
    "moe_router_weight_hook": Kind(("router_weight_similarity",), suffix=".moe_router"),
    "moe_router_logit_hook": Kind(("per_token_expert_entropy",), _PER_CALL, ".moe_router"),
    "expert_load": Kind(("load", "tokens")),
    "adhoc": Kind(keys=("call",)),
    "scalars": Kind(("value",)),
}
_OPTIMIZER_STATE = Kind()
_HISTOGRAM = Kind(("min", "max", "nans", "infs"))


def kind_of(name: str) -> Kind:
    """Any name that is neither listed nor a histogram's is a key of some optimizer's state."""
    return _HISTOGRAM if name.startswith(HISTOGRAM_PREFIX) else KINDS.get(name, _OPTIMIZER_STATE)


def is_feature(name: str) -> bool:
    """Whether the kind is costly, and so is taken on feature steps only."""
    return name.startswith((HISTOGRAM_PREFIX, "adam_")) or bool(kind_of(name).suffix)


@lru_cache(maxsize=256)
def is_optimizer_state(name: str) -> bool:
    return kind_of(name) is _OPTIMIZER_STATE


def describes_parameters(name: str) -> bool:
    """Whether its rows are of parameters, and so of this rank's part of those that are sharded."""
    name = name.removeprefix(HISTOGRAM_PREFIX)
    own = ("grad_reduced", "grad_carried", "param_origin", "param_updated", "update", "other")
    return name in own or name.startswith("adam_") or is_optimizer_state(name)


def optimizer_state_kind(key: object) -> str:
    """The optimizer's own key, changed only where it would be unsafe in a file name or is taken."""
    name = re.sub(r"\W", "_", str(key), flags=re.ASCII)[:80]
    return name if name and is_optimizer_state(name) else f"state_{name}"
