"""Check and time on one GPU all that one GPU can tell, in under eight minutes.

    python tools/gpu_check.py --out DIR [--small]

It runs from a bare checkout, with no network. docs/gpu-check.md describes the sections.
Exits 1 if a section finds a fault, crashes or runs out of time. A missed target is no fault.
"""

import argparse
import math
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

from gpu_checks.report import SUMMARY, Report
from gpu_checks.runner import Section, run_sections

ROOT = Path(__file__).resolve().parents[1]
SECTIONS = (
    Section("machine", "gpu_checks.machine:measure", 25),
    Section("compile", "gpu_checks.warm_up:fill_caches", 80),
    Section("kernels", "gpu_checks.kernels:check", 25),
    Section("tuning", "gpu_checks.tuning:tune", 40),
    Section("attention", "gpu_checks.attention:race", 35),
    Section("decoding", "gpu_checks.decoding:race", 20),
    Section("train_1.3b", "gpu_checks.steps:default", 45),
    Section("llama", "gpu_checks.steps:llama", 25),
    Section("train_125m", "gpu_checks.whole_run:train_resume_export", 55),
    Section("compile_parts", "gpu_checks.steps:compile_parts", 40),
    Section("keep_attention", "gpu_checks.steps:keep_attention", 35),
    Section("profile", "gpu_checks.profile:top_rows", 30),
    Section("sanitizer", "gpu_checks.sanitizer:check", 20),
)


def parse_options() -> argparse.Namespace:
    names = [section.name for section in SECTIONS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--small", action="store_true", help="tiny sizes on the CPU, in Triton's interpreter")
    add("--sections", nargs="+", choices=names, default=names, metavar="NAME", help=" ".join(names))
    add("--deadline-factor", type=float, metavar="X", help="default: 1, or 10 with --small")
    options = parser.parse_args()
    if options.deadline_factor is None:
        options.deadline_factor = 10 if options.small else 1
    if not 0 < options.deadline_factor < math.inf:
        parser.error("--deadline-factor multiplies each deadline; give a number above 0")
    if not options.small:
        import torch

        if not torch.cuda.is_available():
            parser.error("torch sees no GPU; --small runs the same sections on the CPU")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        if any(options.out.iterdir()):
            parser.error(f"{options.out} is not empty; choose another --out")
    except OSError as error:
        parser.error(f"{options.out}: {error.strerror}; choose another --out")
    return options


def set_environment(scratch: Path, small: bool) -> None:
    """For the sections' processes, and those that they start."""
    folders = [str(x) for x in (ROOT / "tools", ROOT, ROOT / "kernels", ROOT / "slurm")]
    sys.path[:0] = folders
    env = os.environ
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, env.get("PYTHONPATH")]))
    env.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    env.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    env["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    # If this is unset, torch.compile moves it, and our kernels would be compiled twice.
    env.setdefault("TRITON_CACHE_DIR", str(scratch / "triton"))
    env["TRITON_INTERPRET"] = str(int(small))
    if small:
        env["CUDA_VISIBLE_DEVICES"] = ""


def main() -> int:
    options = parse_options()
    sections = [
        section._replace(seconds=section.seconds * options.deadline_factor)
        for section in SECTIONS
        if section.name in options.sections
    ]
    # The slow imports start CUDA, which does not survive a fork. Only the CPU can share them.
    context = multiprocessing.get_context("forkserver" if options.small else "spawn")
    context.set_forkserver_preload(["gpu_checks.preload"])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the running section ends too
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))

    report = Report(options.out.resolve(), options.small)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        set_environment(Path(scratch), options.small)
        run_sections(sections, report, Path(scratch), context)
    print(f"\n{report.overview()}\n\nThe rest is in {options.out / SUMMARY}.")
    return int(not report.is_sound())


if __name__ == "__main__":
    sys.exit(main())
