import ast
import re
import runpy
from pathlib import Path

import pytest

from pretrain.runs.loading import load_config

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_table_of_keys_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "config_reference.py"))  # inspect needs a str
    for path, section in tool["PAGES"].items():
        assert path.read_text() == tool["page"](path, section), "run tools/config_reference.py"


def test_the_example_config_loads(tmp_path):
    (tmp_path / "my.yaml").write_text(example("configuration.md", "yaml"))
    assert load_config(tmp_path / "my.yaml").train.lr == 3e-4


def test_the_walk_through_a_step_names_code_that_exists():
    places = re.findall(r"`([\w/]+\.py): ([\w.]+)`", (ROOT / "docs/architecture.md").read_text())
    assert len(places) > 15
    for file, dotted in places:
        node = ast.parse((ROOT / "pretrain" / file).read_text())
        for name in dotted.split("."):
            (node,) = (child for child in node.body if getattr(child, "name", None) == name)
