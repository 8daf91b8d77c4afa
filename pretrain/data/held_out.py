"""Choose the split of a corpus that an evaluation scores."""

import re
import sys
from pathlib import Path

from data_prep.errors import some_of
from data_prep.sources.inputs import InputFile
from data_prep.sources.splits import other_splits

# Patterns for the name of the split, the best first. The last is any but a data card's.
_HELD_OUT = ("(?<![a-z])(val|dev)", "test|eval|h[eo]ld", r"^(?!readme\.md$|dataset_infos\.json$)")


def held_out_files(files: list[InputFile]) -> list[InputFile]:
    """The validation split, or else the test split. All files, unless there is a `train` split."""
    others = other_splits({file.name: file.size for file in files})
    for pattern in _HELD_OUT:
        if splits := [x for x in others if re.search(pattern, Path(x).name.lower())]:
            advice = "To score another split, give it as --corpus."
            print(f"Perplexity is of {some_of(splits, 1)}. {advice}", file=sys.stderr)
            names = {name for split in splits for name in others[split]}
            return [file for file in files if file.name in names]
    return files
