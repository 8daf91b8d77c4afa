import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain.cli.arguments import add_length_scale, add_part, positive, step_number
from pretrain.cli.notices import plain_warnings
from pretrain.cli.sampling import add_sampling, with_sampling_flags
from pretrain.cli.submit import print_outcomes, print_scripts
from pretrain.errors import UserError
from pretrain.signals import catching_stops

if TYPE_CHECKING:
    from pretrain.config.evaluation import EvaluationConfig

_FROM_CONFIG = {  # each is also a key of a config's `evaluation`
    "samples": ("N", "for each task and length; default: the task's own"),
    "seed": ("N", "chooses the samples; default: 0"),
    "batch-tokens": ("N", "the most tokens in a batch; default: 16384"),
    "gate-floor": ("G", "keep QDecay's gate from falling below this"),
    "rope-scaling": ("KIND", "stretch RoPE's frequencies: linear, ntk, yarn or llama3"),
    "rope-factor": ("F", "how many times longer --rope-scaling makes the context"),
    "dtype": ("TYPE", "default: the model's on a GPU, and float32 on a CPU"),
    "corpus": ("INPUT", "long documents, raw or prepared; default: the run's validation split"),
    "essays": ("INPUT", "a local haystack for RULER's essay tasks"),
    "squad": ("FILE", "a local dev-v2.0.json, for qa_1"),
    "hotpotqa": ("FILE", "a local hotpot_dev_distractor_v1.json, for qa_2"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run, an export or a Hugging Face name")
    add(
        "--task",
        action="append",
        required=True,
        metavar="T[,T...]",
        help="perplexity, ruler or one of its tasks, needle, needle_near, needle_far, kv, vt_f1, "
        "facts, facts_multikey, lookup, lookup_dense, salience, inside, lm-eval:NAME, "
        "or your own as FILE.py:CLASS; "
        "T:likelihood scores by the answer's likelihood",
    )
    add("--lengths", default="", metavar="1024,4k", help="default: 1, 2 and 4 times a run's own")
    add("--out", type=Path, required=True, metavar="DIR", help="it goes on from what is there")
    add(
        "--decoder",
        action="append",
        default=[],
        metavar="D",
        help="as for generate; repeat it to compare, or sweep options: pcd:beta=1/2.5,gamma=10/30",
    )
    add("--step", type=step_number, metavar="N", help="one that the run kept; default: its newest")
    add("--chat", action="store_true", help="send prompts through the model's chat template")
    for name, (metavar, text) in _FROM_CONFIG.items():
        add(f"--{name}", metavar=metavar, help=text)
    add("--devices", type=positive(int), metavar="N", help="processes; default: one for each GPU")
    add_sampling(parser)
    add_length_scale(parser)
    add_part(parser)
    add("--skip-impossible", action="store_true", help="record what cannot be run as missing")
    add("--include-path", metavar="DIR", help="your own lm-eval task files, which may run code")
    add("--trust-remote-code", action="store_true", help="run the model's own code")
    add("--site", metavar="FILE", help="queue it on Slurm with this profile, as --devices jobs")
    add("--dry-run", action="store_true", help="with --site: print the scripts, and queue none")


def run(options: argparse.Namespace) -> int:
    names = ("step", "trust_remote_code", "include_path", "skip_impossible")
    others = {name: getattr(options, name) for name in names}
    if options.site is not None:
        _queue(options, others)
        return 0
    if options.dry_run:
        raise UserError("--dry-run prints Slurm's scripts; add --site, or leave it out")
    with catching_stops():
        settings = _settings(options)
        return run_evaluation(options.model, options.out, settings, options, **others)


def run_evaluation(
    model: str, out: Path, settings: "EvaluationConfig", options: argparse.Namespace, **others: Any
) -> int:
    """With several devices, rerun this command on each with a `--part`, then merge the results."""
    with plain_warnings():
        import torch

        from pretrain.evaluation.devices import run_parts
        from pretrain.evaluation.evaluate import evaluate
        from pretrain.evaluation.formatting import table
        from pretrain.runs.pins import unpin

        devices = options.devices or torch.cuda.device_count()
        if devices > 1 and not options.part and (code := run_parts(options.words, devices)):
            return code
        results = evaluate(model, out, settings, part=options.part, **others)
    if not options.part:
        unpin(Path(model), out)
        print(*table(results), f"\nWrote {out}/results.jsonl and samples.jsonl.", sep="\n")
    return 0


def _queue(options: argparse.Namespace, others: dict[str, Any]) -> None:
    from pretrain.jobs import EvalCommand
    from pretrain.slurm.site import load_site

    if options.part:
        raise UserError("--part is for an array of your own; with --site, give --devices")
    site = load_site(options.site)
    if (jobs := options.devices or 1) > site.array_size:
        raise UserError(f"--devices is above the site's array_size of {site.array_size}; lower it")
    settings = _settings(options).model_copy(update={"jobs": jobs})

    from pretrain.slurm.queued_eval import QueuedEval

    work = EvalCommand(model=options.model, out=options.out, evaluation=settings, **others)
    queued = QueuedEval(work, site)
    if options.dry_run:
        print_scripts(queued.write_scripts())
    else:
        outcomes = queued.submit()
        print(queued.out)
        print_outcomes(outcomes)


def _settings(options: argparse.Namespace) -> "EvaluationConfig":
    from pretrain.config.evaluation import EvaluationConfig

    given = {x: getattr(options, x) for x in (name.replace("-", "_") for name in _FROM_CONFIG)}
    given |= {"length_scale": options.length_scale, "trained_length": options.trained_length}
    given |= {"tasks": ",".join(options.task).split(","), "decoders": options.decoder}
    given |= {"lengths": list(filter(None, options.lengths.split(","))), "chat": options.chat}
    return with_sampling_flags(EvaluationConfig, options, **given)
