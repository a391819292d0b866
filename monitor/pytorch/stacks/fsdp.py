"""`fully_shard`, whose shards are DTensors, and `FullyShardedDataParallel`, whose shards are of flat buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from monitor.pytorch.stacks import dtensor
from monitor.pytorch.stacks.home import Home, is_a

_Found = tuple[nn.Module, str, nn.Parameter, Home]


def homes(model: nn.Module) -> Iterator[_Found]:
    for group in _groups(model):
        for managed in group.fsdp_params:
            home, place = _dtensor_home(managed), managed._module_info
            owners = zip([place.module, *place.shared_modules], [place.param_name, *place.shared_param_names])  # noqa: B905
            yield from ((module, name, managed.sharded_param, home) for module, name in owners)
    for module in model.modules():
        if is_a(module, "FullyShardedDataParallel") and module._handle is not None:
            yield from _flat_homes(module._handle)


def data_axes(models: Sequence[nn.Module]) -> set[tuple[int, ...]]:
    meshes = dict.fromkeys(group.mesh_info.mesh for model in models for group in _groups(model))
    return {axis for mesh in meshes for axis in _axes(mesh)}


def _axes(mesh: Any) -> list[tuple[int, ...]]:
    return list(map(dtensor.members, mesh.get_all_groups()))


def _groups(model: nn.Module) -> Iterator[Any]:
    modules: Iterator[Any] = model.modules()
    for state in (module._get_fsdp_state() for module in modules if is_a(module, "FSDPModule")):
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from filter(None, groups)


def _dtensor_home(managed: Any) -> Home:
    home = dtensor.home(managed.sharded_param)
    assert home is not None
    parameter, own_axes = managed.sharded_param, _axes(managed.mesh_info.mesh)
    places = zip(_axes(parameter.device_mesh), parameter.placements, strict=True)
    other_axes = [placement for axis, placement in places if len(axis) > 1 and axis not in own_axes]
    return replace(
        home,
        leaf=lambda: getattr(managed, "_unsharded_param", None),  # it comes with the first forward
        is_gathered=True,
        is_split=any(not placement.is_replicate() for placement in other_axes),
    )


def _flat_homes(handle: Any) -> Iterator[_Found]:
    flat = handle.flat_param
    ends = zip(accumulate(flat._numels_with_padding), flat._is_padding_mask, strict=True)
    spans = [slice(end - n, end) for end, n in zip((e for e, pad in ends if not pad), flat._numels, strict=True)]
    found = {}
    for index, (name, module, _) in enumerate(flat._param_infos):
        parameter = flat._params[index] if flat._params else flat
        found[module, name] = parameter, _flat_home(flat, parameter, index, spans[index])
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        found[module, name] = found[first_module, first_name]
    return ((module, name, *rest) for (module, name), rest in found.items())


def _flat_home(flat: Any, parameter: nn.Parameter, index: int, in_whole: slice) -> Home:
    """With `use_orig_params`, the parameter is itself a view of its part."""
    shard, shape = flat._shard_param_infos[index], tuple(flat._shapes[index])
    in_flat = parameter is flat and shard.in_shard
    home = Home(
        shape,
        parameter if shard.in_shard else None,
        lambda: None if parameter.grad is None else home.cut(parameter.grad),
        lambda: flat,
        lambda arriving: _piece(arriving, in_whole, shape),
        slice(shard.offset_in_shard, shard.offset_in_shard + shard.numel_in_shard) if in_flat else None,
        str(shard.intra_param_start_idx),
        is_gathered=True,
    )
    return home


def _piece(flat: Tensor, span: slice, shape: tuple[int, ...]) -> Tensor:
    return flat.detach()[span].view(shape)
