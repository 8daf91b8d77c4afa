"""Copy the model's source into an export, in the flat form that transformers' loader needs."""

import functools
import importlib.util
import re
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

ENTRY = "modeling_decay"
_CONFIG = "configuration_decay"
_PACKAGE = "pretrain.hf.modeling"
_PROJECT_IMPORT = re.compile(r"^from (\.[\w.]+|(?:pretrain|decay_attention)\.[\w.]+)", re.MULTILINE)
_PREFER_INSTALLED = """
try:  # the installed package adds the GPU kernels; one too old for the first name gives neither
    from decay_attention import decoding_step, attention
except ImportError:
    pass
"""


@functools.cache
def bundled_sources(entry: str = ENTRY) -> dict[str, str]:
    """The text of `entry` and of each of our modules that it imports, by its name in an export.

    Only imports at a module's top level count.
    """
    sources, waiting = {}, [f"{_PACKAGE}.{entry}"]
    while waiting:
        if (name := _flat_name(module := waiting.pop())) not in sources:
            sources[name], imported = _with_flat_imports(module)
            waiting += imported
    return dict(sorted(sources.items()))


def _flat_name(module: str) -> str:
    """`decay_attention.cpu.tiles` becomes `cpu_tiles`, and `pretrain.model.reach` just `reach`."""
    package, *rest = module.split(".")
    return "_".join(rest) if package == "decay_attention" else rest[-1]


def _with_flat_imports(module: str) -> tuple[str, list[str]]:
    """A module's text as an export holds it, and the modules of ours that it imports."""
    spec, imported = importlib.util.find_spec(module), []
    assert spec is not None and spec.origin is not None

    def flatten(match: re.Match[str]) -> str:
        imported.append(importlib.util.resolve_name(match[1], spec.parent))
        return f"from .{_flat_name(imported[-1])}"

    return _PROJECT_IMPORT.sub(flatten, Path(spec.origin).read_text(encoding="utf-8")), imported


def write_sources(folder: Path, user_classes: dict[str, str], user_sources: dict[str, str]) -> None:
    """Write an export's Python files. The user's classes come as names and texts, both by key."""
    sources = bundled_sources() | {f"user_{key}": text for key, text in user_sources.items()}

    sources[_CONFIG] += _naming(x for x in bundled_sources(_CONFIG) if x != _CONFIG)
    sources[ENTRY] += f"\n{_PREFER_INSTALLED}" + _naming(x for x in sources if x != ENTRY)
    for key, name in user_classes.items():
        sources[ENTRY] += f'from .user_{key} import {name} as _\nUSER_CLASSES["{key}"] = _\n'
    for name, text in sources.items():
        (folder / f"{name}.py").write_text(text, encoding="utf-8")


def _naming(modules: Iterable[str]) -> str:
    """Import lines for `modules`: transformers copies only the files that its entry names."""
    lines = "".join(f"from .{name} import __name__ as _\n" for name in modules)
    return f"\n# transformers finds the other files by these lines.\n{lines}"


@contextmanager
def imported_sources(folder: Path) -> Iterator[ModuleType]:
    """Import an export's entry file. Unlike transformers' loader, this leaves no file behind."""
    package = ModuleType(f"export_{uuid.uuid4().hex}")
    package.__path__ = [str(folder)]
    sys.modules[package.__name__] = package
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield importlib.import_module(f".{ENTRY}", package.__name__)
    finally:
        sys.dont_write_bytecode = before
        for name in [name for name in sys.modules if name.startswith(package.__name__)]:
            del sys.modules[name]
