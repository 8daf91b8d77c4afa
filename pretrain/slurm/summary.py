"""What `sweep --dry-run` prints in place of every script."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pretrain.tables import aligned

from .batch import Batch
from .submit import RunChain


def summarize(chains: Sequence[RunChain], report: Batch) -> Iterator[str]:
    """A line for each run, and then one for each kind of job, with what it asks of Slurm."""
    names, rows = {chain.owner: chain.owner.name for chain in chains}, []
    for chain in chains:
        parent = chain.config.init_from
        start = f"; starts from {names.get(parent, parent)}" if parent and chain.jobs else ""
        rows.append([chain.owner.name, (", ".join(chain.jobs) or "none") + start])
    yield from aligned([["run", "stages left"], *rows])

    # By name, so that a preparation counts once, however many runs wait for it.
    jobs = {job.name: (x, job) for batch in (*chains, report) for x, job in batch.jobs.items()}
    kinds: Counter[tuple[str, str]] = Counter()
    for label, job in jobs.values():
        array = [f"--array=0-{job.array - 1}"] if job.array else []
        kinds[re.split("[-_]", label)[0], " ".join([*array, *job.options])] += 1
    counts = [[str(count), *kind] for kind, count in kinds.items()]
    yield ""
    yield from aligned([["jobs", "stage", "each asks for"], *counts], right=(0,))
