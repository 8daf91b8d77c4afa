"""Load the classes that a config names in the user's own files."""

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
from pretrain.config.model_options import BUILTIN_MIXINGS
from pretrain.errors import UserError

from .encoding import Encoding
from .local_mixing import LocalMixing

_BASES = {"encoding": Encoding, "local_mixing": LocalMixing}
_PUBLIC_MODULES = [f"pretrain.model.{x}" for x in ("encoding", "builtin_encodings", "local_mixing")]


class UserCode(NamedTuple):
    """The user's classes and their source, by the key of `model` that names each."""

    classes: dict[str, type]
    sources: dict[str, str]  # with this project's imports made relative, as an export needs them


def load_user_code(model: ModelConfig) -> UserCode:
    _check_encodings(model)
    code = UserCode({}, {})
    for key, (path, name) in model.user_classes.items():
        code.classes[key], code.sources[key] = _load(key, path, name)
    return code


def _check_encodings(model: ModelConfig) -> None:
    own = model.encoding_name if model.encoding_file else None
    if own is None and not model.layer_encodings:
        _check_builtin("model.encoding", model.encoding, "my_file.py:MyEncoding")
    for name in model.layer_encodings:
        if name != own:
            _check_builtin("model.layer_encodings", name, "the class that model.encoding names")
    if own is not None and own not in model.pattern:
        raise UserError(f"model.layer_encodings has no place for {own}; put that name in it")
    if own is None and model.encoding_options:
        raise UserError(
            "model.encoding_options is for your own encodings; built-in ones take model.rope, "
            "model.qdecay and model.gape"
        )


def _check_builtin(key: str, name: str, own: str) -> None:
    if name not in BUILTIN_ENCODINGS:
        nearest = difflib.get_close_matches(name, BUILTIN_ENCODINGS, 1, cutoff=0)[0]
        raise UserError(
            f"{key}: unknown encoding {name!r}; the nearest is {nearest}. Choose {BUILTIN_NAMES}. "
            f"For your own, write {own}"
        )


def _load(key: str, path: Path, name: str) -> tuple[type, str]:
    base = _BASES[key]
    example = f"My{base.__name__}"
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"model.{key}: {path} is not a Python file; write my_file.py:{example}")
    if not name:
        raise UserError(f"model.{key}: name a class after the colon, as in {path}:{example}")
    if name in (*BUILTIN_ENCODINGS, *BUILTIN_MIXINGS):
        raise UserError(f"model.{key}: {name} is a built-in name; rename the class in {path}")
    module_name = f"user_{key}_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]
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
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise UserError(
            f"{path} has no class {name} that subclasses {base.__module__}.{base.__name__}"
        )
    return cls, source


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
                "class in one file, and of this project use only `from MODULE import ...`, with "
                f"{' or '.join(_PUBLIC_MODULES)}"
            )
    return "\n".join(lines)


def _is_local(node: ast.Import | ast.ImportFrom, folder: Path) -> bool:
    if isinstance(node, ast.ImportFrom):
        modules = ["pretrain" if node.level else node.module or ""]
    else:
        modules = [alias.name for alias in node.names]
    roots = {module.partition(".")[0] for module in modules}
    return any(root == "pretrain" or (folder / f"{root}.py").is_file() for root in roots)
