"""Load an encoding from a user's file."""

import ast
import difflib
import hashlib
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

from pretrain.config.encoding_parts import BUILTIN_ENCODINGS, BUILTIN_NAMES
from pretrain.config.model import ModelConfig
from pretrain.errors import UserError

from .encoding import Encoding

_PUBLIC_MODULES = ("pretrain.model.encoding", "pretrain.model.builtin_encodings")


class UserEncoding(NamedTuple):
    cls: type[Encoding]
    source: str  # with this project's imports made relative, as an export needs them


def choose_encoding(model: ModelConfig) -> UserEncoding | None:
    """The user's encoding, or None for a built-in one."""
    own = model.encoding_name if model.encoding_file else None
    if own is None and not model.layer_encodings:
        _check_builtin("model.encoding", model.encoding, "my_file.py:MyEncoding")
    for name in model.layer_encodings:
        if name != own:
            _check_builtin("model.layer_encodings", name, "the class that model.encoding names")
    if model.encoding_file:
        if own not in model.pattern:
            raise UserError(f"model.layer_encodings has no place for {own}; put that name in it")
        return _load(model.encoding_file, model.encoding_name)
    if model.encoding_options:
        raise UserError(
            "model.encoding_options is for your own encodings; built-in ones take model.rope, "
            "model.qdecay and model.gape"
        )
    return None


def _check_builtin(key: str, name: str, own: str) -> None:
    if name not in BUILTIN_ENCODINGS:
        nearest = difflib.get_close_matches(name, BUILTIN_ENCODINGS, 1, cutoff=0)[0]
        raise UserError(
            f"{key}: unknown encoding {name!r}; the nearest is {nearest}. Choose {BUILTIN_NAMES}. "
            f"For your own, write {own}"
        )


def _load(path: Path, name: str) -> UserEncoding:
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"model.encoding: {path} is not a Python file; write my_file.py:MyEncoding")
    if not name:
        raise UserError(f"model.encoding: name a class after the colon, as in {path}:MyEncoding")
    module_name = "user_encoding_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        source = _portable(importlib.util.decode_source(path.read_bytes()), path)
        spec.loader.exec_module(module)
    except UserError:
        raise
    except Exception as error:
        raise UserError(describe_failure(error, path)) from None
    cls = getattr(module, name, None)
    if not (isinstance(cls, type) and issubclass(cls, Encoding)):
        raise UserError(f"{path} has no class {name} that subclasses {_PUBLIC_MODULES[0]}.Encoding")
    return UserEncoding(cls, source)


def describe_failure(error: BaseException, path: Path) -> str:
    """Name the last line of the user's file that the error passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == path.name]
    return f"{path}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


def _portable(source: str, path: Path) -> str:
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source, path.name)):
        if isinstance(node, ast.ImportFrom) and node.module in _PUBLIC_MODULES:
            lines[node.lineno - 1] = lines[node.lineno - 1].replace("pretrain.model.", ".", 1)
        elif isinstance(node, ast.Import | ast.ImportFrom) and _is_local(node, path.parent):
            raise UserError(
                f"{path}:{node.lineno}: an exported model could not run this import. Keep the "
                f"encoding in one file, and use only `from {_PUBLIC_MODULES[0]} import ...` and "
                f"`from {_PUBLIC_MODULES[1]} import ...` of this project"
            )
    return "\n".join(lines)


def _is_local(node: ast.Import | ast.ImportFrom, folder: Path) -> bool:
    if isinstance(node, ast.ImportFrom):
        modules = ["pretrain" if node.level else node.module or ""]
    else:
        modules = [alias.name for alias in node.names]
    roots = {module.partition(".")[0] for module in modules}
    return any(root == "pretrain" or (folder / f"{root}.py").is_file() for root in roots)
