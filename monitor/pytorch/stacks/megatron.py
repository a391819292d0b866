"""Megatron-core: gradients in `main_grad`, float32 master weights, and distributed and chained optimizers."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from monitor.pytorch.measure import Scale
from monitor.pytorch.stacks.dtensor import tensor_coordinates
from monitor.pytorch.stacks.home import Home
from monitor.pytorch.stacks.optimizer import StackOptimizer


def coordinates() -> dict[str, int]:
    state: Any = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return {}
    found = {"data": state.get_data_parallel_rank()}
    if state.get_tensor_model_parallel_world_size() > 1:
        found |= tensor_coordinates(state.get_tensor_model_parallel_group())
    if state.get_pipeline_model_parallel_world_size() > 1:
        found["pipeline"] = state.get_pipeline_model_parallel_rank()
    if state.get_expert_model_parallel_world_size() > 1:
        found["expert"] = state.get_expert_model_parallel_rank()
    return found


class MegatronOptimizer(StackOptimizer):
    can_skip = True

    def __init__(self, outer: Any) -> None:
        super().__init__(outer, "step")
        self._outer = outer
        self._links = [link for link in _links(outer) if link.optimizer is not None]
        for link in _links(outer):
            for buffer in getattr(link, "buffers", ()):  # also those of which this rank has no part
                self.homes |= {id(parameter): _home(parameter, None) for parameter in buffer.params}
        for link in self._links:
            self.homes |= {id(parameter): _home(parameter, held, own) for parameter, held, own in _masters(link)}
        self.hold(group["params"] for optimizer in self.inner() for group in optimizer.param_groups)

    def inner(self) -> Sequence[Any]:
        return [link.optimizer for link in self._links]

    def loss_scale(self) -> Scale | None:
        scaler = next((link.grad_scaler for link in self._links if getattr(link, "grad_scaler", None)), None)
        return (
            None if scaler is None else float(scaler.scale) if scaler.scale.is_cpu else scaler.scale.reshape(()).clone()
        )

    def overflowed(self) -> bool:
        return not self.result[0]

    def gradient_norm(self) -> Any:
        norm = self.result[1]
        return None if isinstance(norm, float) and norm == 0 else norm  # 0.0 says that it does not clip

    def left_out(self) -> Any:
        return False, None, None


def _links(optimizer: Any) -> list[Any]:
    chained = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if chained is None else [link for one in chained for link in _links(one)]


def _masters(link: Any) -> Iterator[tuple[Any, Tensor, slice | None]]:
    """Each parameter, what the inner optimizer holds for it, and which of its elements that is."""
    if hasattr(link, "model_param_gbuf_map"):
        parameters = chain(*link.model_fp32_groups, *link.model_float16_groups)
        shards = chain(*link.shard_fp32_groups, *link.shard_float16_groups)
        masters = chain(*link.shard_fp32_groups, *link.shard_fp32_from_float16_groups)
        for parameter, shard, master in zip(parameters, shards, masters, strict=True):
            stretch = link._get_model_param_range_map(parameter)["param"]
            yield parameter, shard if master is None else master, slice(stretch.start, stretch.end)
    elif hasattr(link, "float16_groups"):
        pairs = zip(chain(*link.float16_groups), chain(*link.fp32_from_float16_groups), strict=True)
        yield from ((parameter, master, None) for parameter, master in pairs)
        yield from ((parameter, parameter, None) for parameter in chain(*link.fp32_from_fp32_groups))
    else:
        yield from ((one, one, None) for group in link.optimizer.param_groups for one in group["params"])


def _home(parameter: Any, held: Tensor | None, stretch: slice | None = None) -> Home:
    def gradient() -> Tensor | None:
        whole = getattr(parameter, "main_grad", parameter.grad)
        return whole if whole is None or stretch is None else home.shaped(whole.view(-1)[stretch])

    def own_gradient(arriving: Tensor) -> Tensor | None:
        # A fused kernel adds straight to `main_grad`, and hands autograd memory that nobody has written.
        return None if getattr(parameter, "grad_added_to_main_grad", False) else arriving

    shape, splits = list(parameter.shape), _splits(parameter)
    for axis, _, count in splits:
        shape[axis] *= count
    part = ",".join(map(str, [*(place for _, place, _ in splits), stretch.start if stretch else 0]))
    home = Home(
        tuple(shape),
        held,
        gradient,
        lambda: parameter,
        own_gradient,
        part=part,
        is_split=bool(splits),
        is_reduced_in_backward=False,
    )
    return home


def _splits(parameter: Any) -> list[tuple[int, int, int]]:
    """The axis, this rank's place and the number of ranks. Experts with one name count as stacked along axis 0."""
    state: Any = sys.modules["megatron.core.parallel_state"]
    if not state.model_parallel_is_initialized():
        return []
    found, is_expert = [], not getattr(parameter, "allreduce", True)
    if getattr(parameter, "tensor_model_parallel", False):
        group = state.get_expert_tensor_parallel_group() if is_expert else state.get_tensor_model_parallel_group()
        found.append((parameter.partition_dim, group.rank(), group.size()))
    if is_expert:
        found.append((0, state.get_expert_model_parallel_rank(), state.get_expert_model_parallel_world_size()))
    return [split for split in found if split[2] > 1]
