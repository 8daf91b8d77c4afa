"""Count what a block of code asks of a device: launches, bytes, messages, and reads on the host.

    with Counting("cuda") as counting:
        attention(q, k, v).sum().backward()
    print(counting.totals())

On the `meta` device nothing runs, a read on the host gives zeros, and a tensor that was left on
the CPU raises.
"""

import contextlib
import math
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from decay_attention import operators
from decay_attention.context import all_to_all

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_COPIES = {"_to_copy", "copy_"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
# These do not read their first argument, or only as much of it as they return.
_OVERWRITE = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like"}
_OVERWRITE |= {"new_zeros", "new_ones", "new_full"}
_LOOK_UP = {"embedding", "gather", "index", "index_select"}
# What a rank sends for each byte of the first argument, if a collective of n goes around a ring.
_SENT: dict[str, Callable[[int], float]] = {
    "allreduce_": lambda n: 2 * (n - 1) / n,
    "allgather_": lambda n: (n - 1) / n,
    "_allgather_base_": lambda n: (n - 1) / n,
    "alltoall_base_": lambda n: (n - 1) / n,
    "_reduce_scatter_base_": lambda n: n - 1,
}


class WrongDeviceError(RuntimeError):
    """An operation got a tensor that is not on the counted device."""


class Counting(TorchDispatchMode):
    """A context that counts the operations on one type of device."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type, self.sends, self.bytes_sent = device_type, 0, 0
        self.launches: Counter[str] = Counter()  # by operation or Triton kernel
        self.collectives: Counter[str] = Counter()
        # Bytes read and written by each operation, outside matrix products and attention.
        self.bytes_moved: Counter[str] = Counter()
        self.host_reads: Counter[str] = Counter()  # by file and line
        self._patches, self._in_attention = contextlib.ExitStack(), False

    def totals(self) -> dict[str, int]:
        return {
            "launches": self.launches.total(),
            "sends": self.sends,
            "collectives": self.collectives.total(),
            "bytes_sent": self.bytes_sent,
            "host_reads": self.host_reads.total(),
            "bytes_moved": self.bytes_moved.total(),
        }

    def __enter__(self) -> Self:
        run = JITFunction.run

        def counted(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self._check_devices(kernel.__name__, _tensors(args, kwargs))
            self.launches[kernel.__name__] += 1
            return None if self.device_type == "meta" else run(kernel, *args, **kwargs)

        self._patches.enter_context(mock.patch.object(JITFunction, "run", counted))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patches.close()
        super().__exit__(*error)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == operators.__package__:
            # Its real body, where `meta` would take its fake.
            with self._inside(), mock.patch.object(self, "_in_attention", True):
                return getattr(all_to_all if name == "exchange" else operators, name)(
                    *args, **kwargs
                )
        with self._inside():  # in a body, composite operations arrive whole
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result

        inputs = _tensors(args, kwargs)
        if name not in _COPIES and any(map(self._on_device, inputs)):
            self._check_devices(name, [x for x in inputs if x.ndim])  # a CPU scalar may join in
        if self._reads_on_host(op, args, kwargs):
            self.host_reads[_caller()] += 1
            if self.device_type == "meta":
                args = [_zeros_on_host(x) for x in args]
        result = op(*args, **kwargs)
        if op.namespace == "c10d":
            self._count_message(name, args)
        elif not (op.is_view or name in _FREE or torch.Tag.inplace_view in op.tags):
            self.launches[name] += any(map(self._on_device, _tensors(result)))
            if not (self._in_attention or name in _PRODUCTS):
                self.bytes_moved[name] += self._bytes_moved(name, args, kwargs, result)
        return result

    def _bytes_moved(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
        """The size of an operation's inputs and results, as if each were passed over once."""
        if name in _OVERWRITE | _LOOK_UP:
            args = (result if name in _LOOK_UP else None, *args[1:])
        tensors = _tensors(args, kwargs | {"out": None}, result)
        return sum(map(_distinct_bytes, filter(self._on_device, tensors)))

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        """Go on counting inside an operation, where torch turns a mode off."""
        super().__enter__()
        try:
            yield
        finally:
            super().__exit__(None, None, None)

    def _on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.device_type

    def _check_devices(self, name: str, tensors: list[Tensor]) -> None:
        """Refuse tensors on another device, some of which `meta` itself lets pass."""
        if stray := [x for x in tensors if not self._on_device(x)]:
            raise WrongDeviceError(
                f"{_caller()}: {name} got a tensor of {list(stray[0].shape)} on {stray[0].device}, "
                f"where the others are on {self.device_type}"
            )

    def _reads_on_host(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        name = op.overloadpacket.__name__
        if name == "copy_":
            return self._on_device(args[1]) and not self._on_device(args[0])
        if not any(map(self._on_device, _tensors(args))):
            return False
        if name == "_to_copy":
            return (kwargs.get("device") or args[0].device).type != self.device_type
        if name == "index":  # only a mask makes the result's shape depend on values
            return any(x.dtype == torch.bool for x in _tensors(args[1]))
        if kwargs.get("output_size") is not None:
            return False
        return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})

    def _count_message(self, name: str, args: Any) -> None:
        group = next(x for x in args if isinstance(x, torch.ScriptObject))
        ranks, size = (
            dist.ProcessGroup.unbox(group).size(),
            sum(x.nbytes for x in _tensors(args[0])),
        )
        if name == "send":
            self.sends += 1
            self.bytes_sent += size
        elif name != "recv_" and ranks > 1:
            self.collectives[name] += 1
            self.bytes_sent += round(size * _SENT.get(name, lambda _: 1)(ranks))


class CountingMessages(Counting):
    """Count only messages, since the rest costs several times the CPU backend's own work."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace in ("c10d", operators.__package__):
            return super().__torch_dispatch__(op, types, args, kwargs)
        return op(*args, **kwargs or {})


def _tensors(*values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _distinct_bytes(x: Tensor) -> int:
    """A tensor's size, without the repeats of an expanded dimension."""
    sizes = (size for size, stride in zip(x.shape, x.stride(), strict=True) if stride or not size)
    return x.element_size() * math.prod(sizes)


def _zeros_on_host(value: Any) -> Any:
    on_meta = isinstance(value, Tensor) and value.is_meta
    return torch.zeros(value.shape, dtype=value.dtype, device="cpu") if on_meta else value


def _caller() -> str:
    ours = (str(Path(torch.__file__).parent), __file__)
    frame = next(x for x in reversed(traceback.extract_stack()) if not x.filename.startswith(ours))
    return f"{frame.filename}:{frame.lineno}"
