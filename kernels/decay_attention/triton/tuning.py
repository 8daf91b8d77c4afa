"""Tile sizes and launch settings, from a stored table. Nothing is timed while a model trains.

triton_tiles.json has `entries`, which are in use, and `candidates`, which tools/gpu_check.py tries
on a GPU. It writes the winners as a table of its own, for DECAY_ATTENTION_TILES to name.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import backends
from ..block import Block, is_learned

VARIABLE = "DECAY_ATTENTION_TILES"
VERSION = 1
TILES = (16, 32, 64, 128)
_STORED = Path(__file__).with_name("triton_tiles.json")


class Launch(NamedTuple):
    own: int  # the tile that a program holds
    other: int  # the tiles that it streams
    warps: int
    stages: int
    tma: bool = False  # stream them with the copy engine of sm_90 and later


class Tuning(NamedTuple):
    forward: Launch
    query_backward: Launch
    key_backward: Launch


_ALLOWED = (TILES, TILES, (4, 8), range(1, 6), (False, True))  # by field of `Launch`
# float32, and heads above 128: for checking results more than for speed.
_SMALL = Tuning(Launch(32, 32, 8, 1), Launch(32, 16, 8, 1), Launch(32, 16, 8, 1))
_overrides: list[Tuning] = []  # not by thread, since a GPU's backward pass has its own


def tuning_for(block: Block) -> Tuning:
    if _overrides:
        return _overrides[-1]
    q, keys = block.queries.q, block.keys
    architecture = backends.architecture(q.device)
    if not architecture:  # the interpreter has no registers to run out of, and pays by the tile
        return Tuning(*[Launch(128, 64, 8, 1)] * 3)
    if q.element_size() > 2 or q.shape[-1] > 128:
        return _SMALL
    gates = "none" if block.queries.rate is None else "rate"
    gates = "clock" if is_learned(keys.clock) else gates if keys.exposure is None else "exposure"
    return table()[entry_name(architecture, q.shape[-1], gates)]


def entry_name(architecture: int, head_size: int, gates: str) -> str:
    """The key of a call's entry in the tuning table, such as `sm90/d128/rate`.

    `gates` is none, rate, exposure or clock: the last of these that a call has.
    """
    # sm80 stands for all the others too: it fits the smallest, with 99 KB of shared memory.
    architecture = architecture if architecture in (90, 100) else 80
    return f"sm{architecture}/d{64 if head_size <= 64 else 128}/{gates}"


def table() -> dict[str, Tuning]:
    """The entries in use: the stored ones, under those of the table that the environment names."""
    return _table(os.environ.get(VARIABLE))


def candidates(name: str) -> dict[str, list[Launch]]:
    """What might beat an entry, by kernel."""
    listed = json.loads(_STORED.read_bytes())["candidates"][name.rpartition("/")[0]]
    return {kernel: [Launch(*x) for x in launches] for kernel, launches in listed.items()}


def write_table(path: Path, entries: dict[str, Tuning]) -> None:
    lines = ",\n".join(f'  "{name}": {json.dumps(x._asdict())}' for name, x in entries.items())
    path.write_text(f'{{"version": {VERSION}, "entries": {{\n{lines}\n}}}}\n')


@contextlib.contextmanager
def overridden(tuning: Tuning) -> Iterator[None]:
    """Every call in the block gets these settings."""
    _overrides.append(tuning)
    try:
        yield
    finally:
        _overrides.pop()


@functools.cache
def _table(retuned: str | None) -> dict[str, Tuning]:
    entries = _read(_STORED)
    if not retuned:
        return entries
    try:
        changes = _read(Path(retuned))
        if unknown := sorted(changes.keys() - entries.keys()):
            raise ValueError(f"{unknown[0]} is no entry's name; one is sm90/d128/rate")
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{VARIABLE}={retuned}: {error}. Name a triton_tiles.json that tools/gpu_check.py "
            "wrote, or unset it"
        ) from None
    return entries | changes


def _read(path: Path) -> dict[str, Tuning]:
    match json.loads(path.read_bytes()):
        case {"version": version, "entries": dict(entries)} if version == VERSION:
            return {name: _entry(name, launches) for name, launches in entries.items()}
    raise ValueError(f'it is not a table with "version": {VERSION} and "entries"')


def _entry(name: str, launches: Any) -> Tuning:
    if not isinstance(launches, dict) or launches.keys() != set(Tuning._fields):
        raise ValueError(f"{name} must have just {', '.join(Tuning._fields)}")
    for kernel, launch in launches.items():
        types = list(map(type, launch)) if isinstance(launch, list) else None
        if types != [int, int, int, int, bool] or any(
            value not in allowed for value, allowed in zip(launch, _ALLOWED, strict=True)
        ):
            raise ValueError(
                f"{kernel} of {name} must be [own tile, other tile, warps, stages, tma], with "
                f"tiles of 16, 32, 64 or 128, 4 or 8 warps and 1 to 5 stages; got {launch}"
            )
        if launch[-1] and name.startswith("sm80"):
            raise ValueError(f"{kernel} of {name} asks for TMA, which needs sm90 or later")
    return Tuning(**{kernel: Launch(*launch) for kernel, launch in launches.items()})
