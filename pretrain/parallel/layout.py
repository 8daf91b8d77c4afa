"""What a layout must satisfy, and what follows from it."""

from pretrain.config import Config
from pretrain.errors import UserError


def check_layout(config: Config) -> None:
    parallel, train = config.parallel, config.train
    tensor, context = parallel.tensor, parallel.context
    for name in ("heads", "kv_heads", "mlp_width"):
        _check_multiple(f"model.{name}", getattr(config.model, name), "parallel.tensor", tensor)
    _check_multiple("model.layers", config.model.layers, "parallel.pipeline", parallel.pipeline)
    if context > 1:
        _check_multiple("train.seq_len", train.seq_len, "2 × parallel.context", 2 * context)
    if parallel.context_method == "all_to_all" and (config.model.kv_heads or 0) % (
        tensor * context
    ):
        raise UserError(
            f"parallel.context_method=all_to_all gives each rank whole heads, and model.kv_heads "
            f"({config.model.kv_heads}) is not a multiple of parallel.tensor × context "
            f"({tensor * context}); use all_gather or ring, which fit any heads"
        )
    _check_multiple("train.seq_len", train.seq_len, "parallel.tensor × context", tensor * context)
    _check_multiple("train.global_batch", train.global_batch, "parallel.data", parallel.data)
    _check_multiple(
        "train.global_batch", train.global_batch,
        "train.micro_batch × parallel.data", config.micro_batch * parallel.data,
    )  # fmt: skip
    if parallel.pipeline > 1 and config.zero_stage > 1:
        raise UserError(
            f"parallel.zero={parallel.zero} needs DeepSpeed's own backward pass, and pipeline "
            "stages run megatron-core's; use parallel.zero=1, or parallel.pipeline=1"
        )
    if train.compile == "layers" and config.zero_stage == 3:
        raise UserError(
            "train.compile=layers would hold on to the weights that parallel.zero=3 frees; "
            "use train.compile=true, or parallel.zero=2"
        )
    if config.attention.backend == "reference" and context > 1:
        raise UserError("attention.backend=reference has no ring; use auto, or parallel.context=1")


def bucket_size(parameters: int) -> int:
    """How many gradients ZeRO reduces at once.

    DeepSpeed's default would take 2 GB of any model, and send nothing until a pass had ended.
    """
    return min(50_000_000, parameters // 4)


def _check_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    if value % divisor:
        raise UserError(
            f"{name} ({value}) must be a multiple of {divisor_name} ({divisor}); change either"
        )
