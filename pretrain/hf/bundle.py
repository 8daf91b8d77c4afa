"""Copy the model's source into an export, in the flat form that transformers' loader needs."""

import importlib.util
import re
import sys
import uuid
from collections.abc import Iterator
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
_ENCODINGS = ("architecture", "builtin_encodings", "encoding", "length_scale", "rope_scaling")
_MODULES = (
    f"pretrain.hf.{ENTRY}",
    "pretrain.hf.configuration_decay",
    "pretrain.hf.gate_cache",
    "pretrain.hf.token_info",
    "pretrain.config.encoding_parts",
    *(f"pretrain.model.{name}" for name in _ENCODINGS),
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


def write_sources(folder: Path, encoding: str, user_source: str | None) -> None:
    """`encoding` names the class in `user_source`, if there is one."""
    sources = {}
    for module in _MODULES:
        spec = importlib.util.find_spec(module)
        assert spec is not None and spec.origin is not None
        text = Path(spec.origin).read_text(encoding="utf-8")
        sources[module.rpartition(".")[2]] = _PROJECT_IMPORT.sub("from .", text)
    if user_source is not None:
        sources["user_encoding"] = user_source

    # transformers copies only the files that the entry file names itself.
    footer = "".join(f"from .{name} import __name__ as _\n" for name in sources if name != ENTRY)
    if user_source is not None:
        footer += f"from .user_encoding import {encoding} as USER_ENCODING\n"
    sources[ENTRY] += (
        f"\n{_PREFER_INSTALLED}# transformers finds the other files by these lines.\n{footer}"
    )
    for name, text in sources.items():
        (folder / f"{name}.py").write_text(text, encoding="utf-8")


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
