"""`torch.ops.npu`, the overflow register and the kernel dump."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch

from torch_npu.simulator import chip, npu, on_host, point_at

_library = torch.library.Library("npu", "FRAGMENT")
EXPORTED = {}


def _operator(schema, key="CompositeImplicitAutograd"):
    def define(function):
        name = function.__name__
        _library.define(name + schema)
        _library.impl(name, function, key)
        EXPORTED[name] = getattr(torch.ops.npu, name)
        return EXPORTED[name]

    return define


@_operator("(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(values, gamma, epsilon=1e-6):
    inverse = (values.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return values * inverse * gamma, inverse.detach()


@_operator("(int[] size, *, ScalarType? dtype=None, Device? device=None, int acl_format=2) -> Tensor")
def empty_with_format(size, *, dtype=None, device=None, acl_format=2):
    return torch.full(size, torch.nan, dtype=dtype, device=device)


@_operator("(Tensor self) -> int")
def get_npu_format(tensor):
    return 2


@_operator("(Tensor dst, Tensor src, int index) -> int")
def npu_change_data_ptr(target, source, index):
    """The target is no view: it keeps a storage and a version of its own, inside the source's memory."""
    stretch = on_host(source).numpy()[index : index + target.numel()]
    with torch.no_grad():
        point_at(target, torch.from_numpy(stretch).view(target.shape))
    return 0


@_operator("(Tensor self, int mode=0) -> Tensor")
def npu_get_float_status(status, mode=0):
    return torch.full((8,), int(chip.overflowed), dtype=torch.int32, device=status.device)


@_operator("(Tensor self, int mode=0) -> Tensor")
def npu_clear_float_status(status, mode=0):
    chip.overflowed = False
    return torch.zeros_like(status)


def _init_dump():
    assert chip.dumped is None, "the dump is on already"
    chip.dump_calls.append("init_dump")


def _set_dump(path):
    options = json.loads(Path(path).read_text())["dump"]
    assert Path(options["dump_path"]).is_dir() and "dump_list" in options
    assert chip.dump_calls[-1] == "init_dump"
    chip.dump_calls.append("set_dump")
    chip.dumped = [] if options.get("dump_op_switch") == "on" else None


def _finalize_dump():
    chip.dump_calls.append("finalize_dump")
    chip.kernels += chip.dumped or []
    chip.dumped = None


def _synchronize(device=None):
    chip.wait("synchronize")
    chip.dump_calls.append("synchronize")


npu.utils = SimpleNamespace(is_support_inf_nan=lambda: not chip.saturates)
vars(npu).update(init_dump=_init_dump, set_dump=_set_dump, finalize_dump=_finalize_dump, synchronize=_synchronize)
