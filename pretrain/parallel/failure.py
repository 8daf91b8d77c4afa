"""Say why a rank failed."""

import re
import traceback

from data_prep.errors import DataError
from pretrain.errors import USER_ERROR, Failure, UserError

_LOST_PEER = r"Connection (closed|reset) by peer|Broken pipe|remote process exited"


def explain(error: BaseException, rank: int) -> Failure:
    if isinstance(error, UserError | DataError):
        return Failure(USER_ERROR, str(error))
    if isinstance(error, OSError) and (error.filename or error.strerror):
        place = f"{error.filename}: " if error.filename else f"rank {rank}: "
        return Failure(1, f"{place}{error.strerror}")
    if isinstance(error, RuntimeError) and re.search(_LOST_PEER, str(error)):
        return Failure(
            1,
            f"rank {rank} lost its connection to another rank, which was killed (was it out of "
            "memory?) or whose node failed",
        )
    return Failure(1, f"rank {rank} failed:\n{''.join(traceback.format_exception(error))}".rstrip())
