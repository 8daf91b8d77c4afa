"""The model's responses to an lm-eval task, kept a document at a time until the task is scored."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from pretrain.evaluation.progress import begin_batch, progress_bar
from pretrain.evaluation.store import Store


class Responses:
    """Caches one cell's responses. lm-eval's own cache holds pickles, and parts cannot share it."""

    def __init__(self, store: Store, cell: tuple[Any, ...]) -> None:
        self._store, self._cell, self._name = store, cell, f"responses-{_digest(cell)}"

    def complete(
        self, work: Sequence[tuple[Any, Any]], respond: Callable[[Any, int], Any]
    ) -> list[Any] | None:
        """Respond to the documents not yet cached, and return all responses. A part returns None.

        `work` has each document's identity and requests. `respond` takes the requests and a seed.
        """
        store, keys = self._store, [_digest(identity) for identity, _ in work]
        known = {row["key"]: row["responses"] for row in store.interim_rows(self._name)}
        share = [n for n in range(len(work)) if store.is_own(n)]
        left = [n for n in share if keys[n] not in known]
        with progress_bar(len(share), len(left)) as bar:
            for n in left:
                begin_batch(bar, self._cell)
                # As text, since a row would lose a log-probability of −inf.
                known[keys[n]] = json.dumps(respond(work[n][1], int(keys[n], 16)))
                store.add_interim(self._name, {"key": keys[n], "responses": known[keys[n]]})
                bar.update()
        return None if store.part else [_tuples(json.loads(known[key])) for key in keys]

    def remove(self) -> None:
        self._store.remove_interim(self._name)


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _tuples(responses: list[Any]) -> list[Any]:
    return [tuple(x) if isinstance(x, list) else x for x in responses]
