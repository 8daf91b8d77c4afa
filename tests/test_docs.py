import ast
import re
import runpy
from pathlib import Path

import pytest

from pretrain.runs.loading import load_config

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BESIDE_THE_CODE = [
    page
    for folder in ("configs", "data_prep", "kernels", "pretrain", "slurm", "tools")
    for page in sorted((ROOT / folder).rglob("README.md"))
]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *BESIDE_THE_CODE]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@each_page
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^):]*)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken, " ".join(broken)


def test_the_manual_is_short():
    words = {page.name: len(page.read_text().split()) for page in MANUAL}  # as `wc -w` counts
    assert sum(words.values()) < 28_000, f"move internals to a README.md beside the code: {words}"


def test_the_gpu_checks_page_names_every_wheel_to_carry():
    required = (ROOT / "tools/gpu_checks/requirements.txt").read_text()
    wheels = re.findall(r"^([\w.-]+)==", required, re.MULTILINE)
    named = {word.strip(",.") for word in prose(ROOT / "docs/gpu-check.md").split()}
    assert wheels and set(wheels) <= named


def test_the_table_of_keys_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "config_reference.py"))  # inspect needs a str
    for path, section in tool["PAGES"].items():
        assert path.read_text() == tool["page"](path, section), "run tools/config_reference.py"


def test_the_example_config_loads(tmp_path):
    (tmp_path / "my.yaml").write_text(example("configuration.md", "yaml"))
    assert load_config(tmp_path / "my.yaml").train.lr == 3e-4


def test_the_walk_through_a_step_names_code_that_exists():
    places = re.findall(r"`([\w/]+\.py): ([\w.]+)`", (ROOT / "pretrain/README.md").read_text())
    assert len(places) > 15
    for file, dotted in places:
        node = ast.parse((ROOT / "pretrain" / file).read_text())
        for name in dotted.split("."):
            (node,) = (child for child in node.body if getattr(child, "name", None) == name)
