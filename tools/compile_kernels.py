"""Compile the Triton kernels for NVIDIA GPUs, with no GPU, and report what they would use.

    python tools/compile_kernels.py [--architectures 90] [--decays none all] [--json]

The backend makes its real launches, on CPU tensors, and a stand-in driver stops each one once it
is compiled. Arguments are therefore specialised just as they are on a GPU. Exits 1 on a problem.
"""

import argparse
import contextlib
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))
from decay_attention import backends, decoding_step, key_bounds
from decay_attention.arguments import Inputs, causal_block, with_clock
from decay_attention.block import upstream_of
from decay_attention.triton import backend as triton_backend
from decay_attention.triton.tuning import Tuning

# The most shared memory that one program may have, in KB. sm_80 is held to the limit of sm_86 and
# sm_89 (its own is 163), because they share its settings.
SHARED_KB = {80: 99, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512
TENSOR_CORES = {90: "HGMMA", 100: "UTCHMMA"}  # elsewhere HMMA
KINDS_OF_LENGTH = (512, 2048, 8192)  # with no side grouped, and long enough for each way to group
# With documents; with a key mask; packed, in a ring; that with a window; and a decoding step.
BLOCKS = ("packed", "padded", "ring", "windowed", "decoding")
DECAYS = {
    "none": (),
    "alibi": ("rate",),
    "gape": ("rate", "exposure"),
    "fox": ("rate", "clock"),
    "all": ("rate", "exposure", "clock"),
}


class Case(NamedTuple):
    architecture: int
    dtype: str
    head_size: int
    decay: str
    block: str = "packed"  # one of BLOCKS


class Usage(NamedTuple):
    kernel: str  # with + for a ring hop's version, which adds to the results
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    tensor_cores: str  # the matrix instructions in the machine code
    instructions: float  # a score, in the leanest inner loop, outside the matrix products
    undecayed: float  # the same for tiles whose rates are all 0, if they have a loop of their own
    serialised: bool  # ptxas, short of registers, made sm_90's asynchronous products wait
    recompiled: bool  # for one of the other lengths


class _StandInDriver(NamedTuple):
    architecture: int

    def get_current_device(self) -> int:
        return self.architecture  # Triton keeps one cache of kernels per device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)


@contextlib.contextmanager
def compiling_for(architecture: int) -> Iterator[list[tuple[Any, dict[str, Any]]]]:
    """Collect the kernels that the backend would launch, each with its keyword arguments."""
    compiled, run = [], triton.JITFunction.run

    def warm_up(kernel: Any, *args: Any, **options: Any) -> None:
        compiled.append((run(kernel, *args, **options | {"warmup": True}), options))

    triton.runtime.driver.set_active(_StandInDriver(architecture))
    with (
        mock.patch.object(triton.JITFunction, "run", warm_up),
        mock.patch.object(backends, "architecture", return_value=architecture),
    ):
        yield compiled


def _forward_and_backward(case: Case, n: int) -> None:
    """The results are meaningless."""
    dtype = getattr(torch, case.dtype)
    q, k, v = (torch.ones(1, heads, n, case.head_size, dtype=dtype) for heads in (4, 2, 2))
    gates = {
        "rate": torch.ones(1, 4, n),
        "exposure": torch.ones(1, 2, n),
        "clock": torch.ones(1, 4, n, dtype=torch.float64),
    }
    given = (gate if name in DECAYS[case.decay] else None for name, gate in gates.items())
    ones = torch.ones(1, n, dtype=torch.long)
    layout = (None, ones.bool()) if case.block == "padded" else (ones, None)
    inputs = Inputs(q, k, v, *given, *layout)
    if case.block == "decoding":
        _decode(inputs)
        return
    window = n if case.block == "windowed" else None  # so each length is a new window too
    block = causal_block(with_clock(inputs), scale=0.1, cutoff=20.0, window=window)
    in_ring = case.block in ("ring", "windowed")
    dtype = torch.float32 if in_ring else dtype
    result = triton_backend.forward(block, None, dtype)[0]
    upstream = upstream_of(q, result._replace(out=q))
    totals = triton_backend.backward(block, upstream, None, dtype)
    if in_ring:
        hop = block._replace(causal=False)
        triton_backend.forward(hop, result, dtype)
        triton_backend.backward(hop, upstream, totals, dtype)


def _decode(inputs: Inputs) -> None:
    """From a cache of fixed size, with padding."""
    q, k, v, rate, exposure, clock, *_ = inputs
    rate = rate if rate is None else rate[:, :, :1]
    decoding_step(
        q[:, :, :1], k, v, bounds=key_bounds(k), length=torch.tensor(1), rate=rate,
        exposure=exposure, clock=clock, key_mask=k[:, 0, :, 0].bool(), backend="triton",
    )  # fmt: skip


def _dump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _loops(code: str) -> list[list[str]]:
    """The instructions of each loop that holds a matrix product and a softmax, shortest first."""
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]*);", code)
    line_at = {int(address, 16): line for line, (address, _) in enumerate(listing)}
    loops = []
    for line, (_, text) in enumerate(listing):
        if jump := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text):
            body = [text for _, text in listing[line_at[int(jump[1], 16)] : line + 1]]
            if any("MUFU.EX2" in x for x in body) and any("MMA" in x for x in body):
                loops.append(body)
    return sorted(loops, key=len)


def usage_of(name: str, kernel: Any, options: dict[str, Any], recompiled: bool = False) -> Usage:
    resources = dict(re.findall(r"(\w+):(\d+)", _dump(kernel, "--dump-resource-usage")))
    code = _dump(kernel, "--dump-sass") if "ADD" in options else ""
    loops = _loops(code)
    products, waits = (
        [sum(x in line for line in loop) for loop in loops] for x in ("MMA", "WARPGROUP.DEPBAR")
    )
    scores = options["OWN"] * options["OTHER"] / (32 * options["num_warps"]) if loops else 1
    counts = [round((len(x) - n) / scores, 1) for x, n in zip(loops, products, strict=True)]
    has_lean_loop = options.get("DECAY") and not (options["EXPOSED"] or options["SPLIT_CLOCK"])
    undecayed = counts.pop(0) if counts and has_lean_loop else 0.0
    return Usage(
        kernel=name,
        registers=int(resources["REG"]),
        spilled_bytes=int(resources["STACK"]) + int(resources["LOCAL"]),
        shared_bytes=kernel.metadata.shared,
        tensor_memory_columns=getattr(kernel.metadata, "tmem_size", None) or 0,
        tensor_cores="+".join(sorted(set(re.findall(r"\b(?:HMMA|HGMMA|UTCHMMA)\b", code)))),
        instructions=counts[0] if counts else 0.0,
        undecayed=undecayed,
        serialised=any(x >= n > 0 for x, n in zip(waits[:2], products, strict=False)),
        recompiled=recompiled,
    )


def usages(case: Case, lengths: list[int]) -> Iterator[Usage]:
    """For each kernel, its version that takes the most registers."""
    with compiling_for(case.architecture) as compiled:
        for n in KINDS_OF_LENGTH:
            _forward_and_backward(case, n)
        expected = {kernel.hash for kernel, _ in compiled}
        for n in lengths:
            _forward_and_backward(case, n)
    by_name: dict[str, dict[str, Any]] = {}
    for kernel, options in compiled:
        name = kernel.name.removesuffix("_kernel") + "+" * options.get("ADD", False)
        by_name.setdefault(name, {})[kernel.hash] = kernel, options
    for name, versions in by_name.items():
        found = (usage_of(name, *x, not versions.keys() <= expected) for x in versions.values())
        yield max(found, key=lambda usage: (usage.spilled_bytes, usage.registers))


def problems(case: Case, usage: Usage) -> list[str]:
    """Only the tuned cases have to be fast; all have to run."""
    tuned = case.dtype != "float32" and case.head_size <= 128
    attends = usage.kernel.rstrip("+") in Tuning._fields  # the others build the schedule
    wanted = TENSOR_CORES.get(case.architecture, "HMMA")
    checks = {
        "too much shared memory": usage.shared_bytes > 1024 * SHARED_KB[case.architecture],
        "too much tensor memory": usage.tensor_memory_columns > TENSOR_MEMORY_COLUMNS,
        # Triton specialises on strides that are multiples of 16, as length · head size may be.
        "compiled again for another length or window": usage.recompiled
        and case.head_size % 16 == 0,
        "spills registers": tuned and usage.spilled_bytes > 0,
        f"not all {wanted}": tuned and attends and usage.tensor_cores != wanted,
        "waits for each product in turn": tuned and usage.serialised,
    }
    return [problem for problem, found in checks.items() if found]


def _line(case: Case, usage: Usage, found: list[str]) -> str:
    return (
        f"sm_{case.architecture:<3} {case.dtype:8} d={case.head_size:<3} {case.decay:5} "
        f"{case.block:6} {usage.kernel:15} {usage.registers:3} registers "
        f"{usage.spilled_bytes:4} B spilled "
        f"{usage.shared_bytes / 1024:4.0f}/{SHARED_KB[case.architecture]} KB shared  "
        f"{usage.tensor_cores:7} {usage.instructions or '':4} {usage.undecayed or '':4} "
        f"{'; '.join(found) or 'ok'}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for option, kind, choices, default in (
        ("--architectures", int, SHARED_KB, [80, 90, 100]),
        ("--dtypes", str, ["bfloat16", "float16", "float32"], ["bfloat16"]),
        ("--head-sizes", int, None, [64, 128]),
        ("--decays", str, DECAYS, list(DECAYS)),
        ("--blocks", str, BLOCKS, ["packed", "ring", "windowed", "decoding"]),
        ("--lengths", int, None, [1, 333, 1500, 8200]),
    ):
        parser.add_argument(option, type=kind, choices=choices, default=default, nargs="+")
    parser.add_argument("--json", action="store_true", help="print one JSON object per kernel")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("TRITON_INTERPRET is set, and the interpreter compiles nothing; unset it")

    failed = False
    axes = (args.architectures, args.dtypes, args.head_sizes, args.decays, args.blocks)
    for fields in itertools.product(*axes):
        case = Case(*fields)
        for usage in usages(case, args.lengths):
            found = problems(case, usage)
            record = case._asdict() | usage._asdict() | {"problems": found}
            print(json.dumps(record) if args.json else _line(case, usage, found), flush=True)
            failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
