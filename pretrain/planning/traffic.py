"""The bytes that a rank sends in one step, if each collective goes around a ring."""

from collections import Counter
from typing import NamedTuple

from decay_attention.ring import gradient_tokens_sent, tokens_sent
from pretrain.config import Config
from pretrain.training.sizes import EncodingCost, ModelSizes, PipelineStage, pipeline_stages


class Traffic(NamedTuple):
    """The bytes that a rank sends in a step, by the kind of parallelism that needs them."""

    tensor: float
    context: float
    zero: float
    pipeline: float


def traffic(model: ModelSizes, config: Config) -> Traffic:
    """The traffic of the rank that sends most."""
    middle = (config.parallel.context - 1) // 2  # under a window, the zigzag's ends send less
    return max((sent_by(model, config, x, middle) for x in pipeline_stages(model, config)), key=sum)


def sent_by(model: ModelSizes, config: Config, stage: PipelineStage, context_rank: int) -> Traffic:
    parallel, recompute = config.parallel, bool(config.train.recompute)
    tokens = stage.tokens * config.micro_batches
    stream = tokens * model.sizes.width * model.itemsize

    # Attention and the MLP each gather and scatter, both ways, and the MLP gathers again for its
    # weights' gradient. The embedding and the loss do one of the two, both ways.
    per_layer = 4 + 4 * recompute + 4 + (not config.train.only_gates)
    exchanges = stage.layers * per_layer + 2 * stage.first + 2 * stage.last
    tensor = exchanges * stream * _others(parallel.tensor)

    pipeline = (2 - stage.first - stage.last) * stream / parallel.tensor
    if model.sizes.tie_embeddings and stage.first != stage.last and not config.train.only_gates:
        pipeline += 4 * stage.table
    context = _context(model, config, stage, context_rank) if parallel.context > 1 else 0
    return Traffic(tensor, context, _zero(model, config, stage), pipeline)


def _context(model: ModelSizes, config: Config, stage: PipelineStage, rank: int) -> float:
    parallel, encodings = config.parallel, model.encodings(config.parallel.tensor, 1)
    size, method = parallel.context, parallel.context_method
    shard, total = config.train.seq_len // size, 0.0
    kinds = Counter((encodings[n], model.sizes.window(n)) for n in stage.own_layers)
    for (encoding, window), layers in kinds.items():
        if method == "all_to_all":
            sent = shard * _for_heads(model, config, encoding)
        else:
            place = (shard, rank, size, window if method == "ring" else None)
            key, gradients = _for_a_key(model, config, encoding, window)
            sent = tokens_sent(*place) * key + gradient_tokens_sent(*place) * gradients
        # Each rank gathers the ends of all chunks, and their gradients are all-reduced.
        passes = 1 + bool(config.train.recompute) + 2
        total += layers * (sent + passes * 2 * (size - 1) * encoding.looked_back * model.itemsize)
    return total * config.train.global_batch / parallel.data


def _for_a_key(
    model: ModelSizes, config: Config, encoding: EncodingCost, window: int | None
) -> tuple[float, float]:
    """The bytes of sending one key to one rank in all passes, and those of its gradients."""
    vectors, exposure, clock = _values(model, config, encoding)[1:]
    indices = 1 + bool(window) + bool(encoding.decay and not clock)  # document, position, clock
    key = model.itemsize * vectors + 4 * exposure + 8 * (clock + indices)
    passes = 3 if config.train.recompute is True else 2
    return passes * key, 4 * (vectors + exposure + clock)


def _for_heads(model: ModelSizes, config: Config, encoding: EncodingCost) -> float:
    """The bytes that all-to-all sends for a token: attention's inputs, output and gradients."""
    heads, vectors, exposure, clock = _values(model, config, encoding)
    size, queries = config.parallel.context, heads * model.sizes.head_size
    gates = 4 * (heads * bool(encoding.decay) + exposure) + 8 * clock
    backward = model.itemsize * (2 * queries + vectors) + gates
    forward = backward + 4 * heads + 8 * size  # the log-sum-exp, and the document for every rank
    return ((1 + bool(config.train.recompute)) * forward + backward) * _others(size)


def _values(model: ModelSizes, config: Config, encoding: EncodingCost) -> list[float]:
    """Count a token's query heads on one rank, and its values in k and v, exposure and clock."""
    heads, kv_heads = model.sizes.heads, model.sizes.kv_heads
    whole = (heads, 2 * model.kv, encoding.exposure * kv_heads, encoding.clock * heads)
    return [count / config.parallel.tensor for count in whole]


def _zero(model: ModelSizes, config: Config, stage: PipelineStage) -> float:
    gradients, passes = 4 * stage.trained, config.micro_batches
    if config.zero_stage == 3:
        sent = passes * (gradients + 2 * model.itemsize * stage.parameters)
    else:  # DeepSpeed all-reduces its buckets, which is twice a reduce-scatter
        reductions = passes if config.zero_stage == 2 else 1
        sent = reductions * 2 * gradients + model.itemsize * stage.trained
    return sent * _others(stage.replicas)


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks
