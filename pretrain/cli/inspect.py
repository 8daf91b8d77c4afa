import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain.cli.arguments import step_number
from pretrain.errors import UserError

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
        print_counts(dataset)
        _print_lengths(counts(dataset))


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
        width = max(len("source"), *(len(x.name) for x in sources))
        print(
            f"\nsequence {'source':{width}} {'document':>11} {'tokens':>24} {'targets':>7}  begins"
        )
        for x in contents.excerpts():
            part, begins = f"{x.start}:{x.stop} of {x.length}", repr(x.text[:_CHARACTERS_SHOWN])
            place = f"{x.sequence:8} {x.source:{width}} {x.document:11} {part:>24}"
            print(f"{place} {sum(x.targets):7}  {begins}")


def print_counts(dataset: "Dataset") -> None:
    from data_prep.inspection import counts

    total = counts(dataset)
    print(dataset.path)
    print(f"{'':10} {'documents':>13} {'tokens':>17} {'shards':>7}")
    for name, row in {**total["splits"], "total": total}.items():
        print(f"{name:10} {row['documents']:13,} {row['tokens']:17,} {row['shards']:7,}")
    if dataset.has_answers:
        print(
            f"{total['answers']:,} answers; the loss counts {total['targets']:,} tokens "
            f"({total['targets'] / total['stored_tokens']:.1%}), and no prompt"
        )
    reasons = ", ".join(f"{reason}: {n:,}" for reason, n in total["skipped_by_reason"].items())
    skipped = f"{total['skipped']:,} ({reasons})" if reasons else "0"
    print(f"read {total['read']:,}, skipped {skipped}")
    bos = "none" if dataset.bos_id is None else dataset.bos_id
    print(f"vocabulary {dataset.vocab_size:,}, BOS {bos}, EOS {dataset.eos_id}")


def _print_lengths(total: dict[str, Any]) -> None:
    print(f"\n{'length in tokens':>23} {'documents':>13}  share of the tokens")
    for row in total["lengths"]:
        span, share = f"{row['from']:,} to {row['to']:,}", row["tokens"] / total["tokens"]
        print(f"{span:>23} {row['documents']:13,} {share:7.1%} {'#' * round(40 * share)}".rstrip())
    shares = (f"{int(length) // 1024}K {x:.1%}" for length, x in total["share_over"].items())
    print(f"tokens in documents over {', '.join(shares)}")
