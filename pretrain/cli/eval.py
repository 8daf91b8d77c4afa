import argparse
from pathlib import Path

from pretrain.cli.arguments import (
    add_length_scale,
    add_part,
    add_sampling,
    flags_of,
    positive,
    step_number,
)
from pretrain.cli.submit import print_outcomes, print_scripts
from pretrain.errors import UserError

_FROM_CONFIG = {  # each is also a key of a config's `evaluation`
    "samples": ("N", "for each task and length; default: the task's own"),
    "seed": ("N", "chooses the samples; default: 0"),
    "batch-tokens": ("N", "the most tokens in a batch; default: 16384"),
    "gate-floor": ("G", "keep QDecay's gate from falling below this"),
    "rope-scaling": ("KIND", "stretch RoPE's frequencies: linear, ntk, yarn or llama3"),
    "rope-factor": ("F", "how many times longer --rope-scaling makes the context"),
    "dtype": ("TYPE", "default: the model's on a GPU, and float32 on a CPU"),
    "device-map": (
        "LIMITS",
        "spread the weights over devices: auto, or as in 0=20GiB,1=20GiB,cpu=60GiB; "
        "the rest is read from the disk",
    ),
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
        dest="tasks",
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
        dest="decoders",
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


def run(options: argparse.Namespace) -> None:
    from pretrain.jobs import Evaluate

    job = Evaluate.from_flags(**flags_of(options, "site", "dry_run"))
    if options.site is None:
        if options.dry_run:
            raise UserError("--dry-run prints Slurm's scripts; add --site, or leave it out")
        return job.run()

    from pretrain.slurm.queued_eval import QueuedEval
    from pretrain.slurm.site import load_site

    queued = QueuedEval(job, load_site(options.site))
    if options.dry_run:
        print_scripts(queued.write_scripts())
    else:
        outcomes = queued.submit()
        print(queued.owner)
        print_outcomes(outcomes)
