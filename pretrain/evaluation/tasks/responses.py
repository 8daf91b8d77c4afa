"""The model's responses to an lm-eval task, kept a document at a time until the task is scored."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from pretrain.evaluation.progress import begin_batch, progress_bar
from pretrain.evaluation.store import Store
from pretrain.runs.evaluations import COST, total_cost
from pretrain.runs.rows import Row

from .costs import Meter


class Responses:
    """Caches one cell's responses. lm-eval's own cache holds pickles, and parts cannot share it."""

    def __init__(self, store: Store, meter: Meter, cell: tuple[Any, ...]) -> None:
        self._store, self._cell, self._name = store, cell, f"responses-{_digest(cell)}"
        self._meter = meter
        self.cost: Row = {}  # the `total_cost` of all responses, once they are complete

    def complete(
        self, work: Sequence[tuple[Any, Any]], respond: Callable[[Any, int], Any]
    ) -> list[Any] | None:
        """Respond to the documents not yet cached, and return all responses. A part returns None.

        `work` has each document's identity and requests. `respond` takes the requests and a seed.
        """
        store, keys = self._store, [_digest(identity) for identity, _ in work]
        known = {row["key"]: row for row in store.interim_rows(self._name)}
        share = [n for n in range(len(work)) if store.is_own(n)]
        left = [n for n in share if keys[n] not in known]
        with progress_bar(len(share), len(left)) as bar:
            for n in left:
                begin_batch(bar, self._cell)
                with self._meter.measuring(self._cell) as cost:
                    # As text, since a row would lose a log-probability of −inf.
                    text = json.dumps(respond(work[n][1], int(keys[n], 16)))
                known[keys[n]] = {"key": keys[n], "responses": text, COST: cost}
                store.add_interim(self._name, known[keys[n]])
                bar.update()
        if store.part:
            return None
        self.cost = total_cost([known[key] for key in keys])
        return [_tuples(json.loads(known[key]["responses"])) for key in keys]

    def remove(self) -> None:
        self._store.remove_interim(self._name)


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _tuples(responses: list[Any]) -> list[Any]:
    return [tuple(x) if isinstance(x, list) else x for x in responses]
