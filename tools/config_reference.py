"""Rewrite the tables of keys in the docs from the config classes. Each ends its page."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from pretrain.config import Config
from pretrain.config.parsing import section_keys
from pretrain.config.section import Section
from pretrain.slurm.site import SiteProfile

DOCS = Path(__file__).parents[1] / "docs"
PAGES = {DOCS / "configuration.md": Config, DOCS / "slurm.md": SiteProfile}
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def page(path: Path, section: type[Section]) -> str:
    rows = []
    for key, field in section_keys(section):
        derived = field.is_required() or field.default in (None, {}, [])
        derived = derived or "Default:" in field.description
        default = "" if derived else f"`{str(field.default).lower()}`"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{x}`' for x in choices)}." if choices else ""
        rows.append(f"| `{key}` | {default} | {field.description}{listed} |\n")
    return path.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    for path, section in PAGES.items():
        path.write_text(page(path, section), encoding="utf-8")
