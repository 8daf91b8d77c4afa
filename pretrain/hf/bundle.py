"""Copy the model's source into an export, in the flat form that transformers' loader needs."""

import importlib.util
import re
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

ENTRY = "modeling_decay"
_ATTENTION = (
    "all_gather",
    "all_to_all",
    "arguments",
    "backends",
    "block",
    "boundaries",
    "cpu_backend",
    "cpu_dense",
    "cpu_schedule",
    "cpu_strips",
    "cpu_tiles",
    "decoding",
    "interface",
    "messages",
    "method",
    "method_table",
    "one_query",
    "operators",
    "reference",
    "ring",
    "routes",
    "zigzag",
)
_PARTS = ("builtin_encodings", "encoding", "length_scale", "local_mixing", "reach", "rope_scaling")
_CONFIG = "configuration_decay"
_ARCHITECTURE = (  # all that `_CONFIG` needs
    *(f"pretrain.config.{name}" for name in ("encoding_parts", "model_options")),
    *(f"pretrain.model.{name}" for name in ("architecture", *_PARTS)),
)
_MODULES = (
    *(f"pretrain.hf.{name}" for name in (ENTRY, _CONFIG, "gate_cache", "token_info")),
    *_ARCHITECTURE,
    *(f"decay_attention.{name}" for name in _ATTENTION),
)
_PROJECT_IMPORT = re.compile(
    r"^from (?:pretrain\.config|pretrain\.model|decay_attention)\.", re.MULTILINE
)
_PREFER_INSTALLED = """
try:  # the installed package adds the GPU kernels; one too old for the first name gives neither
    from decay_attention import decoding_step, attention
except ImportError:
    pass
"""


def bundled_sources() -> dict[str, str]:
    """The text of each of our modules that an export holds, by its name there."""
    sources = {}
    for module in _MODULES:
        spec = importlib.util.find_spec(module)
        assert spec is not None and spec.origin is not None
        text = Path(spec.origin).read_text(encoding="utf-8")
        sources[module.rpartition(".")[2]] = _PROJECT_IMPORT.sub("from .", text)
    return sources


def write_sources(folder: Path, user_classes: dict[str, str], user_sources: dict[str, str]) -> None:
    """The user's own classes come by their names and their files' text, both by key."""
    sources = bundled_sources() | {f"user_{key}": text for key, text in user_sources.items()}

    sources[_CONFIG] += _naming(module.rpartition(".")[2] for module in _ARCHITECTURE)
    sources[ENTRY] += f"\n{_PREFER_INSTALLED}" + _naming(x for x in sources if x != ENTRY)
    for key, name in user_classes.items():
        sources[ENTRY] += f'from .user_{key} import {name} as _\nUSER_CLASSES["{key}"] = _\n'
    for name, text in sources.items():
        (folder / f"{name}.py").write_text(text, encoding="utf-8")


def _naming(modules: Iterable[str]) -> str:
    """transformers copies only the files that the one it loads names itself."""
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
