import argparse
import json
import sys
from pathlib import Path

from pretrain.cli.arguments import add_length_scale, add_sampling
from pretrain.cli.prompt_file import read_prompt
from pretrain.errors import UserError
from pretrain.notices import plain_warnings

DECODERS = "greedy (the default), pcd, beam, dola-low, dola-high, ms-poe, rerank or rephrase"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run, an export or a Hugging Face name")
    add("--prompt", action="append", dest="prompts", metavar="TEXT", help="repeat it for a batch")
    add(
        "--prompt-file",
        action="append",
        dest="prompts",
        type=Path,
        metavar="FILE",
        help="one prompt, as text; - is standard input; may be repeated too",
    )
    add("--chat", action="store_true", help="send each prompt through the model's chat template")
    add(
        "--decoder",
        default="greedy",
        metavar="NAME[:KEY=VALUE,...]",
        help=f"{DECODERS}; with options, as in pcd:beta=1.5,gamma=20",
    )
    add("--max-new-tokens", type=int, default=100, metavar="N", help="default: 100")
    add_sampling(parser)
    add("--seed", type=int, default=0, help="for sampling")
    add("--batch-size", type=int, default=8, metavar="N", help="prompts at a time; default: 8")
    add_length_scale(parser)
    add(
        "--device-map",
        metavar="LIMITS",
        help="spread the weights over devices: auto, or as in 0=20GiB,1=20GiB,cpu=60GiB; "
        "the rest is read from the disk",
    )
    add("--trust-remote-code", action="store_true", help="run the model's own code")
    add("--json", action="store_true", help="a line for each prompt: text, token_ids, settings")


def run(options: argparse.Namespace) -> None:
    if not options.prompts:
        raise UserError("there is no prompt; give --prompt TEXT or --prompt-file FILE")
    prompts = [read_prompt(x) if isinstance(x, Path) else x for x in options.prompts]

    from pretrain.config.evaluation import Sampling
    from pretrain.config.flags import from_flags
    from pretrain.decoding.by_name import decoder_named
    from pretrain.decoding.generate import check_options, generate_all
    from pretrain.decoding.memory import memory_guard
    from pretrain.decoding.plain import check_set_once
    from pretrain.hf.loading import load_model
    from pretrain.hf.rescaling import Rescaling

    decoder = decoder_named(options.decoder)
    sampling = from_flags(
        Sampling, **{x: getattr(options, x) for x in Sampling.model_fields}
    ).sampling()
    numbers = {name: getattr(options, name) for name in ("max_new_tokens", "seed", "batch_size")}
    check_options(**numbers, temperature=sampling.get("temperature", 0))  # before the model loads
    check_set_once(decoder, sampling)
    numbers |= sampling
    rescaling = Rescaling(options.length_scale, options.trained_length)
    model, tokenizer = load_model(
        options.model, options.trust_remote_code, rescaling=rescaling, device_map=options.device_map
    )
    model.trims_last_layer = True  # only our models read this
    stream = None if options.json or len(prompts) > 1 else _write
    results = generate_all(
        model, tokenizer, prompts, decoder=decoder, chat=options.chat, stream=stream, **numbers
    )
    settings = {"decoder": options.decoder} | decoder.settings() | numbers
    advice = "shorten the prompt, lower --batch-size, or leave more room with --device-map"
    with plain_warnings(), memory_guard("generating", advice):
        for number, result in enumerate(results, 1):
            if options.json:
                _write(json.dumps(result._asdict() | {"settings": settings}))
            elif not stream:
                _write(f"==> prompt {number} <==\n{result.text}")
            _write("\n")


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a model may write what the terminal cannot show
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
