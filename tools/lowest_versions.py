"""Print a constraints file that pins each dependency to its floor in pyproject.toml.

A resolver's own "lowest" mode would step over a floor that cannot be installed, and not say so.
"""

import re
import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    project = tomllib.loads(text)["project"]
    for requirement in [*project["dependencies"], *project["optional-dependencies"]["lm-eval"]]:
        if not (floor := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)):
            sys.exit(f"pyproject.toml gives no lowest version of {requirement}")
        print(f"{floor[1]}=={floor[2]}")
