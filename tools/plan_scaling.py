"""Print how 8B scales with the number of GPUs: `plan`'s estimates, not measurements.

python tools/plan_scaling.py
"""

from pretrain.planning.plan import make_plan
from pretrain.planning.rates import Rates
from pretrain.runs.loading import load_config

TOKENS_A_STEP = 1 << 22
MODELS = {
    "QDecay": [],
    "with the penalty": ["train.reach_penalty=0.3", "train.reach_penalty_start=0"],
    "`rope`": ["model.encoding=rope"],
}


def row(length: int, name: str, gpus: int) -> list[object]:
    keys = [f"train.seq_len={length}", f"train.global_batch={TOKENS_A_STEP // length}"]
    keys += ["parallel.data=1"]  # any layout that suits the batch
    plan = make_plan(load_config("64k-64xh100", [*keys, *MODELS[name]]))
    best, _, time = plan.estimator(Rates()).fitting_layouts(plan.config, gpus)[0]
    parallel, recompute = best.parallel, best.train.recompute
    layout = f"{parallel.data} × {parallel.context} × {parallel.tensor} × {parallel.pipeline}"
    layout += f", {parallel.context_method}" * (parallel.context > 1)
    layout += f", ZeRO-{best.zero_stage}" + ", recompute" * bool(recompute)
    sending = time.tensor + time.context + time.zero + time.pipeline
    parts = (time.weights, time.attention, sending, time.imbalance + time.host + time.idle)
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
