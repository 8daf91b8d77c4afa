"""Import megatron-core and DeepSpeed, which is most of a rank's start."""

import contextlib
import gc
import logging
import sys
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def importing_frameworks() -> Iterator[None]:
    """Wrap the imports of megatron-core and DeepSpeed in this."""
    with _quiet(), _without_mlflow(), freezing_imports():
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the block's warnings. Both libraries warn of extensions that we do not use."""
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        yield
    logging.disable(logging.NOTSET)
    warnings.filterwarnings("ignore", module=r"megatron|deepspeed|torch\.distributed\.c10d_logger")


@contextlib.contextmanager
def _without_mlflow() -> Iterator[None]:
    """Make `import mlflow` fail within the block.

    DeepSpeed's autotuner would load it on every rank, and our uploader is another process.
    """
    sys.modules.setdefault("mlflow", None)  # type: ignore[arg-type]  # importing it now fails
    try:
        yield
    finally:
        if sys.modules["mlflow"] is None:
            del sys.modules["mlflow"]


@contextlib.contextmanager
def freezing_imports() -> Iterator[None]:
    """Hide what the block imports from the garbage collector, whose pauses stall every rank."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
        if len(sys.modules) > modules:  # a later run must not keep an earlier one's garbage
            gc.freeze()
    finally:
        gc.enable()
