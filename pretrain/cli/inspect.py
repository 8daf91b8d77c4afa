import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain.cli.arguments import step_number
from pretrain.errors import UserError
from pretrain.tables import aligned

if TYPE_CHECKING:
    from data_prep.dataset import Dataset

_CHARACTERS_SHOWN = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir", type=Path, metavar="DIR", help="a folder from `pretrain prepare`, or a run"
    )
    parser.add_argument(
        "--step", type=step_number, metavar="N", help="of a run: list that step's documents"
    )
    parser.add_argument(
        "--data",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="with --step: a data set of the run's that has moved; repeat it for several",
    )
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")
    parser.add_argument("--verify", action="store_true", help="first check every file's hash")
    parser.add_argument(
        "--documents",
        action="store_true",
        help="print each document's text, tokens and any answers as a JSON line, in input order",
    )


def run(options: argparse.Namespace) -> None:
    from data_prep.dataset import Dataset
    from data_prep.inspection import counts, decoded_documents
    from pretrain.data.formatting import describe_counts, describe_lengths

    if options.step is not None:
        return _print_step(options)
    if options.data or (options.dir / "run.json").exists():
        raise UserError("a run is inspected a step at a time, and --data is for that; add --step N")
    dataset = Dataset(options.dir)
    if options.verify:
        _verify(dataset)
    if options.documents:
        for document in decoded_documents(dataset):
            print(json.dumps(document))  # in ASCII, so that no reader takes U+2028 for a line end
    elif options.json:
        print(json.dumps(counts(dataset)))
    else:
        print(*describe_counts(dataset), "", *describe_lengths(dataset), sep="\n")


def _verify(dataset: "Dataset") -> None:
    from data_prep.inspection import verify

    verify(dataset)
    print(f"All {len(dataset.manifest.files()):,} files match their hashes.", file=sys.stderr)


def _print_step(options: argparse.Namespace) -> None:
    from pretrain.data.step_contents import StepContents

    contents = StepContents(options.dir, options.step, options.data)
    phase, sources = contents.phase, contents.mix.sources
    for source in sources if options.verify else ():
        _verify(source.dataset)
    if options.documents:
        for excerpt in contents.excerpts():
            print(json.dumps(excerpt._asdict()))
    elif options.json:
        rows = (x._asdict().items() for x in contents.excerpts())
        places = [{k: v for k, v in row if k not in ("tokens", "text", "targets")} for row in rows]
        paths = {x.name: str(x.dataset.path) for x in sources}
        print(json.dumps({"step": options.step, "sources": paths, "documents": places}))
    else:
        print(
            f"step {options.step:,}: {phase.global_batch:,} sequences of {phase.seq_len:,} tokens"
        )
        print(*(f"{x.name}: {x.dataset.path}" for x in sources), sep="\n")
        lines: list[list[Any]] = [["sequence", "source", "document", "tokens", "targets", "begins"]]
        for x in contents.excerpts():
            part, begins = f"{x.start}:{x.stop} of {x.length}", repr(x.text[:_CHARACTERS_SHOWN])
            lines.append([x.sequence, x.source, x.document, part, sum(x.targets), begins])
        print("", *aligned(lines, right=(0, 2, 3, 4)), sep="\n")
