"""PCD's local-aware pass: some rows of a batch see another position encoding than the rest."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from pretrain.errors import UserError
from pretrain.patching import replaced

from .model_parts import (
    describe,
    encodings,
    frequency_buffers,
    parts_named,
    rotary_base,
    rotary_tables,
)

_TABLE_BASE = 10_000.0  # GPT-J and CodeGen have it in their code, not in their configs


class Locality(NamedTuple):
    alpha: float
    ratio: float
    rate_factor: float
    gate_floor: float


@functools.lru_cache(maxsize=64)
def over_rotation(pairs: int, alpha: float, ratio: float, device: torch.device) -> Tensor:
    """θ*_j / θ_j for j = 1..pairs. As a factor it suits scaled RoPE, and leaves 0 at 0."""
    j = torch.arange(1, pairs + 1, dtype=torch.float64)
    kept = 2 - (alpha * j / pairs).exp()
    return (kept + (1 - kept) * ratio ** (-(j - 1) / pairs)).float().to(device)


class LocalPass:
    def __init__(self, model: Any) -> None:
        self.name = describe(model)
        self.rotaries = frequency_buffers(model)
        self.tables = rotary_tables(model)
        self.encodings = {
            x: (parts_named("Rope", x), parts_named("QDecay", x)) for x in encodings(model)
        }

    @functools.cached_property
    def bases(self) -> set[float]:
        found = {rotary_base(x, name) for x, names in self.rotaries.items() for name in names}
        found |= {rope.base for ropes, _ in self.encodings.values() for rope in ropes}
        found |= {_TABLE_BASE for _ in self.tables}
        return {base for base in found if base}

    @contextmanager
    def on(self, rows: Tensor, locality: Locality) -> Iterator[None]:
        """Patch the model for one forward pass, in which the True `rows`, [batch], are local."""
        patches = _Patches(rows[:, None, None], locality, self.name)
        with patches:
            for rotary, names in self.rotaries.items():
                patches.rotary(rotary, names)
            for attention in self.tables:
                patches.table(attention)
            for encoding, (ropes, gates) in self.encodings.items():
                patches.encoding(encoding, ropes, gates)
            yield


class _Patches(ExitStack):
    def __init__(self, local: Tensor, locality: Locality, name: str) -> None:
        super().__init__()
        self.local, self.locality, self.name = local, locality, name

    def faster(self, frequencies: Tensor) -> Tensor:
        alpha, ratio, *_ = self.locality
        return frequencies * over_rotation(frequencies.shape[-1], alpha, ratio, frequencies.device)

    def by_row(self, local: Tensor, standard: Tensor) -> Tensor:
        """Pick `local` in the local rows, else `standard`. Both are [..., batch, any, any]."""
        return torch.where(self.local.to(standard.device), local.to(standard.device), standard)

    def rotary(self, module: Any, names: list[str]) -> None:
        """Run transformers' rotary module again, so that its layout and its scale are its own."""

        def merge(local: Tensor, standard: Tensor) -> Tensor:
            if standard.ndim < 3 or standard.shape[-3] not in (1, len(self.local)):
                raise UserError(
                    f"{self.name} shares one table of angles among all rows of a batch, so PCD "
                    "cannot run on it; use transformers' own class for it, in version 5"
                )
            return self.by_row(local, standard)

        def hook(_: Any, args: Any, kwargs: Any, standard: Any) -> Any:
            args, kwargs = send_to_device((args, kwargs), getattr(module, names[0]).device)
            with ExitStack() as stack:
                for name in names:
                    stack.enter_context(replaced(module, name, self.faster(getattr(module, name))))
                # Its decorator has just set dynamic frequencies, and would set them back.
                local = inspect.unwrap(type(module).forward)(module, *args, **kwargs)
            if isinstance(standard, Tensor):
                return merge(local, standard)
            return tuple(map(merge, local, standard))

        self.enter_context(module.register_forward_hook(hook, with_kwargs=True))

    def table(self, attention: Any) -> None:
        """Give GPT-J's table a row for each token of this call, and point the positions there."""

        def hook(_: Any, args: Any, kwargs: Any) -> Any:
            table, positions = attention.embed_positions, kwargs["position_ids"]
            pairs = table.shape[1] // 2
            frequencies = _TABLE_BASE ** -(torch.arange(pairs, device=positions.device) / pairs)
            angles = positions[..., None] * self.faster(frequencies)
            local = torch.cat([angles.sin(), angles.cos()], -1).to(table.dtype)
            rows = self.by_row(local, table.to(positions.device)[positions])
            self.enter_context(replaced(attention, "embed_positions", rows.flatten(0, 1)))
            places = torch.arange(rows.shape[:2].numel(), device=positions.device)
            return args, kwargs | {"position_ids": places.view(rows.shape[:2])}

        self.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))

    def encoding(self, encoding: Any, ropes: list[Any], gates: list[Any]) -> None:
        """Patch a layer of ours: over-rotate it if it rotates, or else make it decay faster."""
        rotated = False

        def frequencies(original: Any, device: torch.device) -> Tensor:
            nonlocal rotated
            rotated, standard = True, original(device)
            return self.by_row(self.faster(standard), standard)[:, None]

        def hook(_: Any, args: Any, encoded: Any) -> Any:
            if rotated or encoded.rate is None:
                return encoded
            rate = self.by_row(encoded.rate * self.locality.rate_factor, encoded.rate)
            return encoded._replace(rate=rate)

        for rope in ropes:
            patched = functools.partial(frequencies, rope.frequencies)
            self.enter_context(replaced(rope, "frequencies", patched))
        for gate in gates if not ropes else ():
            raised = max(gate.floor, self.locality.gate_floor)
            self.enter_context(replaced(gate, "floor", torch.where(self.local, raised, gate.floor)))
            self.enter_context(gate.register_forward_pre_hook(_move_floor))
        self.enter_context(encoding.register_forward_hook(hook))


def _move_floor(gate: Any, args: Any) -> None:
    gate.floor = gate.floor.to(args[0].device)  # not its weights', which may be offloaded
