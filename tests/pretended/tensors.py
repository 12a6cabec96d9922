"""Where a tensor is: a label on its storage, which its views share."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretended.events import note

CPU = torch.device("cpu")
state = SimpleNamespace(gpu=0, target=None)
"""The current GPU, and the device on which the call in progress makes its results."""
CUDA_ONLY = {}
"""By name, functions that replace a call on a GPU."""

_ONLY_SHAPES = {"expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type", "backward", "grad"}
_TAKE_HOST_INDICES = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_NEED_A_VALUE = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}


@contextmanager
def unwatched():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def place(tensor):
    with torch._C.DisableTorchFunction():
        holder = tensor._values() if tensor.is_sparse else tensor
        return getattr(holder.untyped_storage(), "gpu", tensor.device)


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from tensors_in(*(value.values() if isinstance(value, dict) else value))


def named(device):
    device = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", state.gpu)
    return CPU if device.type == "cpu" else device


def _making_on(device, function, /, *arguments, **options):
    previous, state.target = state.target, device
    try:
        return function(*arguments, **options)
    finally:
        state.target = previous


def _real(device):
    return CPU if device.type == "cuda" else device


def _transfer(source, target, non_blocking):
    if source.type != target.type and "meta" not in (source.type, target.type):
        note("copy" if non_blocking else "wait", f"to {target.type}")


def _moved(tensor, device=None, dtype=None, non_blocking=False, copy=False):
    source = place(tensor)
    target = source if device is None else named(device)
    _transfer(source, target, non_blocking)
    return _making_on(target, tensor.to, _real(target), dtype, copy=copy or target != source)


def _to(function, tensor, *arguments, copy=False, **options):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    like = next(tensors_in(arguments), None)
    return _moved(tensor, device if like is None else place(like), dtype, non_blocking, copy)


def _from_values(function, values, *arguments, device=None, **options):
    if isinstance(values, Tensor) and function.__name__ == "as_tensor":
        return _moved(values, device, *arguments, **options)
    if function.__name__ == "new_tensor":
        device = device or place(values)
    made = _making_on(CPU, function, values, *arguments, **options)
    return _moved(made.detach(), device).requires_grad_(made.requires_grad)


def _copy(function, target, source, non_blocking=False):
    if isinstance(source, Tensor):
        _transfer(place(source), place(target), non_blocking)
    return function(target, source)


def _on_the_host(function, tensor, *arguments, **options):
    if place(tensor).type == "cuda":
        raise TypeError(f"{function.__name__} cannot take a tensor on {place(tensor)}")
    return tensor.clone() if function.__name__ == "pin_memory" else function(tensor, *arguments, **options)


def _to_list(function, tensor):
    _transfer(place(tensor), CPU, non_blocking=False)
    return function(tensor)


_BETWEEN_DEVICES = {
    "to": _to,
    "cpu": lambda function, tensor: _moved(tensor, CPU),
    "cuda": lambda function, tensor, device="cuda", **options: _moved(tensor, device, **options),
    "type_as": lambda function, tensor, other: _moved(tensor, place(other), other.dtype),
    "copy_": _copy,
    "tolist": _to_list,
    "get_device": lambda function, tensor: -1 if place(tensor).index is None else place(tensor).index,
    **dict.fromkeys(["tensor", "as_tensor", "new_tensor"], _from_values),
    **dict.fromkeys(["numpy", "__array__", "pin_memory"], _on_the_host),
}
_PROPERTIES = {
    "device": place,
    "is_cuda": lambda tensor: place(tensor).type == "cuda",
    "is_cpu": lambda tensor: place(tensor) == CPU,
}


def _shared_place(name, tensors):
    """A number on the host may take part, unless it is to be changed."""
    places = [place(tensor) for tensor in tensors]
    gpu = next((device for device in places if device.type == "cuda"), None)
    if gpu is None or name in _ONLY_SHAPES:
        return places[0] if places else CPU
    for index, (tensor, device) in enumerate(zip(tensors, places, strict=True)):
        is_changed = index == 0 and name.endswith("_") and not name.startswith("__")
        if device == gpu or (device == CPU and tensor.dim() == 0 and not is_changed):
            continue
        if not (device == CPU and index and name in _TAKE_HOST_INDICES):
            raise RuntimeError(f"{name} got tensors on {gpu} and on {device}")
        note("wait", "host index")
    return gpu


class Calls(TorchFunctionMode):
    """Checks what Python calls. Below it, all tensors are seen to be on the CPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__" and (answer := _PROPERTIES.get(getattr(function.__self__, "__name__", ""))):
            return answer(arguments[0])
        if name in ("__get__", "__set__", "device", "_parse_to"):
            return function(*arguments, **options)
        options.pop("pin_memory", None)
        if name in _BETWEEN_DEVICES:
            return _BETWEEN_DEVICES[name](function, *arguments, **options)
        device = _shared_place(name, list(tensors_in(arguments, options)))
        if options.get("device") is not None:
            device = named(options["device"])
            options["device"] = _real(device)
        if device.type == "cuda" and name in CUDA_ONLY:
            return _making_on(device, CUDA_ONLY[name], function, *arguments, **options)
        return _making_on(device, function, *arguments, **options)


class Operators(TorchDispatchMode):
    """Labels each new storage, those that autograd makes too, and notes what needs a value from a GPU."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            name, inputs = operator.overloadpacket.__name__, list(tensors_in(arguments, options))
            gpu = next((device for device in map(place, inputs) if device.type == "cuda"), None)
            is_masked = name == "index" and any(index.dtype == torch.bool for index in inputs[1:])
            if gpu and (name in _NEED_A_VALUE or is_masked):
                note("wait", name)
            result = operator(*arguments, **(options or {}))
            if (device := state.target or gpu) and device.type == "cuda":
                given = {tensor.untyped_storage()._cdata for tensor in inputs}
                for storage in (tensor.untyped_storage() for tensor in tensors_in(result) if tensor.is_cpu):
                    if storage._cdata not in given:
                        storage.gpu = device
            return result


def watch_tensors():
    run_backward = torch.autograd._engine_run_backward

    def watched_backward(*arguments, **options):
        with Calls():  # `backward` is a call too, and so the mode is off in its hooks
            return _making_on(None, run_backward, *arguments, **options)

    torch.autograd._engine_run_backward = watched_backward
    Calls().__enter__()
    Operators().__enter__()
