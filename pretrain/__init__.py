"""Long-context pretraining with learned attention decay. docs/python.md describes these names."""

from .api import evaluate, export, load_config, train, write_report
from .errors import RankError, StoppedError, UserError
from .version import __version__

__all__ = [
    "RankError",
    "StoppedError",
    "UserError",
    "__version__",
    "evaluate",
    "export",
    "load_config",
    "train",
    "write_report",
]
