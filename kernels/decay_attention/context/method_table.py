"""The ways to split a sequence, by name."""

from ..operators import SPLIT_METHODS
from .all_gather import AllGather
from .all_to_all import AllToAll
from .method import Method
from .ring import Ring

METHODS: dict[str, type[Method]] = {"ring": Ring, "all_gather": AllGather, "all_to_all": AllToAll}
SPLIT_METHODS.update(METHODS)


def check_method(name: str, kv_heads: int, size: int) -> None:
    if name not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {name!r}")
    if obstacle := METHODS[name].obstacle(kv_heads, size):
        fitting = [repr(x) for x, method in METHODS.items() if not method.obstacle(kv_heads, size)]
        raise ValueError(f"the {name} method {obstacle}; use method={' or '.join(fitting)}")
