"""Read a config: a preset or a YAML file, then KEY=VALUE overrides."""

import os
from collections.abc import Sequence
from pathlib import Path

from pretrain.config import Config
from pretrain.config.model import split_class
from pretrain.errors import UserError

from .parsing import Setting, file_settings, fill, override_setting


def shipped(kind: str = "") -> dict[str, Path]:
    """The presets by name, or with `sites`, the example site profiles."""
    package = Path(__file__).parents[1]
    # A wheel holds them; an editable install finds them in the checkout.
    folders = (package / "configs", package.parent / "configs")
    folder = next(folder for folder in folders if folder.is_dir())
    return {path.stem: path for path in sorted((folder / kind).glob("*.yaml"))}


def parse_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """The config as written. `load_config` in runs/loading.py adds the model of `init_from`."""
    return fill(Config, config_settings(source, overrides), str(source))


def config_settings(source: str | Path, overrides: Sequence[str]) -> dict[str, Setting]:
    """The settings of a YAML file or a preset, then of `dotted.key=value` overrides."""
    path = _locate(str(source), Path(), "")
    settings = {"run_dir": Setting(f"runs/{path.stem}", str(source)), **_read(path, ())}
    settings |= dict(override_setting(override, Config) for override in overrides)
    _check_encoding_is_used(settings)
    return settings


def _check_encoding_is_used(settings: dict[str, Setting]) -> None:
    """Refuse a `model.encoding` that the user gave, and `layer_encodings` would hide."""
    encoding, pattern = settings.get("model.encoding"), settings.get("model.layer_encodings")
    if not (encoding and pattern and pattern.value) or split_class(str(encoding.value))[0]:
        return
    first, second = (x.origin.rpartition(":")[0] for x in (encoding, pattern))  # files, if any
    if first in ("", second) and encoding.value not in pattern.value:
        raise UserError(
            f"{encoding.origin}: model.encoding has no effect beside model.layer_encodings; "
            "leave it out, or set model.layer_encodings=[]"
        )


def is_from_preset(setting: Setting) -> bool:
    return setting.origin.rpartition(":")[0] in map(str, shipped().values())


def _locate(name: str, folder: Path, origin: str) -> Path:
    path = folder / Path(os.path.expanduser(name))
    if path.is_file():
        return path
    if name in shipped():
        return shipped()[name]
    raise UserError(f"{origin}{name} is neither a file nor a preset ({', '.join(shipped())})")


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Setting]:
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself; remove one `extends`")
    settings = file_settings(path, Config, also=("extends",))
    base = settings.pop("extends", None)
    if base is None or base.value is None:
        return settings
    base_path = _locate(str(base.value), path.parent, f"{base.origin}: ")
    return _read(base_path, (*extended_by, path.resolve())) | settings
