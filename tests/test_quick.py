from pathlib import Path

import pytest

pytestmark = pytest.mark.quick
ROOT = Path(__file__).parents[1]


def test_the_quick_tests_reach_every_package():
    layers = [x.parent.relative_to(ROOT) for x in ROOT.glob("pretrain/*/__init__.py")]
    folders = [ROOT / "tests" / x for x in [*layers, "data_prep", "kernels", "slurm"]]
    texts = {x: "".join(file.read_text() for file in x.rglob("test_*.py")) for x in folders}
    assert [folder for folder, text in texts.items() if "pytest.mark.quick" not in text] == []
