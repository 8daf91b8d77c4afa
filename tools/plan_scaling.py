"""Print the table of docs/planning.md on how 8B scales: `plan`'s estimates, not measurements.

python tools/plan_scaling.py
"""

from pretrain.planning.plan import make_plan
from pretrain.planning.rates import Rates
from pretrain.runs.loading import load_config

TOKENS_A_STEP, GPU_BYTES = 1 << 22, 80e9
MODELS = {"first gates": "alibi+qdecay", "21% of pairs": "alibi+qdecay", "`rope`": "rope"}
TRAINED_SHARE = 0.21  # about what a small trained model keeps at 64K: see docs/benchmarks.md


def row(length: int, name: str, gpus: int) -> list[object]:
    keys = [f"train.seq_len={length}", f"train.global_batch={TOKENS_A_STEP // length}"]
    config = load_config("64k-64xh100", [*keys, f"model.encoding={MODELS[name]}"])
    estimator = make_plan(config).estimator(Rates(), TRAINED_SHARE if "%" in name else None)
    best, _, time = estimator.fitting_layouts(config, gpus, GPU_BYTES)[0]
    parallel, recompute = best.parallel, best.train.recompute
    layout = f"{parallel.data} × {parallel.context} × {parallel.tensor} × {parallel.pipeline}"
    layout += f", {parallel.context_method}" * (parallel.context > 1)
    layout += f", ZeRO-{parallel.zero_stage}" + ", recompute" * bool(recompute)
    sending = time.tensor + time.context + time.zero + time.pipeline
    parts = (time.weights, time.attention, sending, time.imbalance + time.idle)
    shares = (f"{x / time.total:.0%}" for x in parts)
    rate = f"{TOKENS_A_STEP / time.total / gpus:,.0f}"
    return [f"{length >> 10:,}K", name, gpus, layout, f"{time.total:.1f}", rate, *shares]


def main() -> None:
    print(
        "| Length | Attention | GPUs | Data × context × tensor × pipeline | Step, s "
        f"| Tokens/s a GPU | Weights | Attention | Traffic | Waiting |\n{'|---' * 10}|"
    )
    for length in (1 << 16, 1 << 20):
        for name in MODELS:
            for gpus in (64, 512):
                print("|", " | ".join(map(str, row(length, name, gpus))), "|", flush=True)


if __name__ == "__main__":
    main()
