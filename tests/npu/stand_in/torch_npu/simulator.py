"""A simulated `npu:0`. Importing this registers it for good, so it is for a process of its own.

Its tensors are plain ones of torch's PrivateUse1 backend. Their memory is the host's, and the CPU's kernels compute on
it. As on the real device there is no float64, a copy to the host arrives late, and an overflow sets a register.
"""

import threading
from collections import Counter
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from weakref import WeakSet

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_MOVES = ("copy_", "fill_", "masked_fill", "masked_fill_", "where", "cat", "stack", "index", "index_select", "clone")


class Chip:
    def __init__(self):
        self.lock = threading.RLock()
        self.in_flight = []
        self.reset()

    def reset(self, saturates=False):
        self.catch_up()
        self.saturates = saturates
        self.overflowed = False
        self.is_capturing = False
        self.waits = []
        """Why the host waited, each time."""
        self.operators = Counter()
        self.dumped = None
        """While the kernel dump is on, the operators that have run. They then go to `kernels`."""
        self.kernels, self.dump_calls = [], []

    def catch_up(self):
        """The device finishes its queue while the host does something else."""
        with self.lock:
            while self.in_flight:
                self.in_flight.pop(0)()

    def wait(self, why):
        self.waits.append(why)
        self.catch_up()


chip = Chip()
_pinned = WeakSet()


class Event:
    def __init__(self):
        self._done = True

    def record(self):
        self._done = False
        with chip.lock:
            chip.in_flight.append(partial(setattr, self, "_done", True))

    def query(self):
        return self._done

    def synchronize(self):
        """torch_npu drains the queues of all streams first, even for an event that is done."""
        chip.wait("Event.synchronize")


npu = ModuleType("torch_npu.npu")
vars(npu).update(
    Event=Event,
    device=lambda device: nullcontext(),
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    is_current_stream_capturing=lambda: chip.is_capturing,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
)
_setup_privateuseone_for_python_backend("npu", npu)
DEVICE = torch.device("npu", 0)


def on_host(value):
    """A CPU tensor on the same memory. A test looks through it without being counted."""
    if isinstance(value, torch.device) and value.type == "npu":
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.device.type == "npu"):
        return value
    host = torch.empty(0, dtype=value.dtype)
    return host.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())


def point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host, storage.resizable = memory, lambda: True  # as the device's own memory is
    place = (host.storage_offset(), host.shape, host.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, storage, *place)
    return tensor


def _on_device(host):
    if host.dtype in (torch.float64, torch.complex128):
        raise TypeError("the NPU has no float64")
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _saturate(result):
    if result.is_floating_point() and not result.isfinite().all():
        chip.overflowed = True
        result.nan_to_num_()


def _compute(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    chip.operators[operator.name()] += 1
    if chip.dumped is not None:
        chip.dumped.append(name)
    given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    if any(tensor.is_cpu and tensor.dim() for tensor in given) and not name.startswith("index"):
        raise RuntimeError(f"{name} got tensors on two devices")
    if torch.Tag.dynamic_output_shape in operator.tags or torch.Tag.data_dependent_output in operator.tags:
        masks = any(tensor.dtype is torch.bool for tensor in given[1:])
        if name != "index" or masks:
            chip.wait(name)
    hosts = {id(tensor): on_host(tensor) for tensor in given}
    args, kwargs = tree_map(lambda value: hosts[id(value)] if id(value) in hosts else on_host(value), (args, kwargs))
    originals = {id(hosts[id(tensor)]): tensor for tensor in given}

    def back(result):
        if not isinstance(result, torch.Tensor):
            return result
        if chip.saturates and name not in _MOVES and "empty" not in name:
            _saturate(result)
        original = originals.get(id(result))
        if original is None:
            return _on_device(result)
        return original if original.shape == result.shape else point_at(original, result)

    return tree_map(back, operator(*args, **kwargs))


def _copy(target, source, non_blocking=False):
    chip.operators["aten::copy_"] += 1
    if target.is_cpu and non_blocking:
        arrived = on_host(source).clone()
        target.fill_(77)
        with chip.lock:
            chip.in_flight.append(partial(target.detach().copy_, arrived))
        return target
    if target.is_cpu:
        chip.wait("a copy to the host")
    elif source.is_cpu and not (non_blocking and source.untyped_storage() in _pinned):
        chip.wait("a blocking or unpinned copy to the device")
    written = on_host(target).copy_(on_host(source))
    if chip.saturates and target.dtype.itemsize < source.dtype.itemsize:
        _saturate(written)
    return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, **_options):
    return _copy(torch.empty_like(source, dtype=dtype, device=device), source, non_blocking)


def _unseen(kernel, *args, **kwargs):
    """No function mode sees into a real kernel."""
    with torch._C.DisableTorchFunction():
        return kernel(*args, **kwargs)


def _pin(tensor):
    pinned = tensor.clone()
    _pinned.add(pinned.untyped_storage())
    return pinned


torch.Tensor.pin_memory = _pin  # a backend that is written in Python has no pinned allocator
_VIEWS = ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_OWN = {"copy_": _copy, "_to_copy": _to_copy}
_OWN |= {name: partial(getattr(aten, name).default.redispatch, _CPU_KEY) for name in _VIEWS}
_library = torch.library.Library("aten", "IMPL")
for _name in torch._C._dispatch_get_all_op_names():
    _space, _, _short = _name.partition("::")
    _has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, _name)
    if _space == "aten" and (_short in _OWN or (_has("CPU") and not _has("CompositeImplicitAutograd"))):
        _packet, _, _overload = _short.partition(".")
        _kernel = _OWN.get(_short) or partial(_compute, getattr(getattr(aten, _packet), _overload or "default"))
        _library.impl(_short, partial(_unseen, _kernel), "PrivateUse1")
