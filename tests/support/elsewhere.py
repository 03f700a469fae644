"""Stand-ins for GPUs, on machines without one.

Their tensors say that they are on `meta` or `meta:1`, hold real numbers, and like CUDA's refuse to meet a tensor of
another device. Each device counts its memory, and may run out of it.
"""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE, SECOND_DEVICE = torch.device("meta"), torch.device("meta", 1)
_aten = torch.ops.aten
_LISTS = (list, tuple)
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
# The host needs a number from the device, if only the size of the result.
_READING = {_aten._local_scalar_dense, _aten.nonzero, _aten.masked_select, _aten._unique2, _aten.equal}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, numbers, device):
        tensor = cls._make_wrapper_subclass(
            cls, numbers.shape, numbers.stride(), numbers.storage_offset(), dtype=numbers.dtype, device=device
        )
        tensor.numbers = numbers
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used outside `elsewhere()`")

    def tolist(self):
        return self.cpu().tolist()


def _mapped(function, value):
    """Applies `function` to each tensor in nested lists. torch's own tree_map would take most of the stand-in's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)([_mapped(function, inner) for inner in value]) if isinstance(value, _LISTS) else value


class _Devices(TorchDispatchMode):
    def __init__(self, limits):
        super().__init__()
        self.limits = dict(limits)  # bytes, by device
        self.used, self.peak = Counter(), Counter()  # bytes, by device
        self.reads = 0  # times that the host waited for a result
        self.blocking_copies = 0  # copies from the host, after each of which CUDA waits for all earlier work
        self.launches = 0  # operations that ran
        self._storages = set()

    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, and torch's guard against that would take a quarter of the time."""
        return False

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if operation.overloadpacket is _aten._efficientzerotensor:
            # Forward-mode derivatives use these, and they have no numbers to hold.
            operation = _aten.zeros.default
        tensors = []

        def plain(tensor):
            tensors.append(tensor)
            return tensor.numbers if isinstance(tensor, Remote) else tensor

        plain_args, plain_values = _mapped(plain, (args, list(kwargs.values())))
        plain_kwargs = dict(zip(kwargs, plain_values, strict=True))
        remote = [tensor for tensor in tensors if isinstance(tensor, Remote)]
        target = self._target(operation, args, kwargs, tensors, remote)
        self._count(operation, args, kwargs, tensors, remote, target)
        if kwargs.get("device"):
            plain_kwargs["device"] = torch.device("cpu")
        result = operation(*plain_args, **plain_kwargs)
        if target.type == "cpu":
            return result
        given = {id(tensor.numbers): tensor for tensor in remote}
        return _mapped(
            lambda out: given[id(out)] if id(out) in given else self._allocated(out, target), result
        )

    def _target(self, operation, args, kwargs, tensors, remote):
        """The device of the result. Raises where CUDA would."""
        if operation.overloadpacket is _aten.copy_:
            return args[0].device
        assert len({tensor.device for tensor in remote}) <= 1, f"{operation} got tensors of two devices"
        if remote and operation.overloadpacket in _INDEXING:
            assert isinstance(args[0], Remote), f"{operation} indexes a CPU tensor"
        elif remote:
            assert not any(t.is_cpu and t.ndim for t in tensors), f"{operation} got a tensor left on the CPU"
        return kwargs.get("device") or (remote[0].device if remote else torch.device("cpu"))

    def _count(self, operation, args, kwargs, tensors, remote, target):
        name, on_host = operation.overloadpacket, [tensor for tensor in tensors if tensor.is_cpu]
        if target.type == "cpu":
            self.reads += bool(remote)
            return
        by_mask = name is _aten.index and any(t.dtype == torch.bool for t in remote if t is not args[0])
        self.reads += name in _READING or by_mask
        self.launches += not operation.is_view and name is not _aten._unsafe_view
        if name in _INDEXING:
            self.blocking_copies += sum(tensor.ndim > 0 for tensor in on_host)
        elif name in (_aten._to_copy, _aten.copy_) and on_host:
            self.blocking_copies += not (kwargs.get("non_blocking") or args[2:] == (True,))

    def _allocated(self, numbers, device):
        storage = numbers.untyped_storage()
        key, size = storage._cdata, storage.nbytes()
        if key not in self._storages:
            if self.used[device] + size > self.limits.get(device, float("inf")):
                raise torch.OutOfMemoryError(f"{device} has no room for {size} more bytes.")
            self._storages.add(key)
            self.used[device] += size
            self.peak[device] = max(self.peak[device], self.used[device])
            weakref.finalize(storage, self._free, key, size, device)
        return Remote(numbers, device)

    def _free(self, key, size, device):
        self._storages.remove(key)
        self.used[device] -= size


class _Calls(TorchFunctionMode):
    """What must be done above the dispatcher. For `meta`, torch drops a literal's numbers before any operation sees them."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and args[0].is_meta:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        is_literal = function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor)
        if is_literal and kwargs.get("device") in (DEVICE, SECOND_DEVICE):
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if function == torch.Tensor.data.__set__ and isinstance(args[1], Remote):
            return torch.utils.swap_tensors(args[0], torch.nn.Parameter(args[1], args[0].requires_grad))
        if function is torch.histc:
            # CUDA's takes integers, and the CPU's does not.
            return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        return function(*args, **kwargs)


@contextmanager
def elsewhere(limits=()):
    """`limits` has the bytes of memory of each device that may run out."""
    with _Calls(), _Devices(limits) as devices:
        yield devices
