# The study of docs/results.md: `pretrain sweep study --jobs 2`.
# Every model has the `recall` preset's data, size, local mixing and length scale.
extends: recall
model:
  qdecay: {cutoff: null}
train:
  reach_penalty: 0
evaluation:
  lengths: [128, 256, 512, 1k, 2k]
  samples: 32
sweep:
  # The main rows. The hybrid has a global NoPE layer, and then a RoPE layer with a window.
  - model.encoding=alibi+qdecay train.reach_penalty=0.3 model.qdecay.cutoff=12 seed=1,2,3,4,5
  - model.encoding=rope,nope,fox,p-rope+gape,nope+gape seed=1,2,3,4,5
  - model.layer_encodings=[nope,rope] model.layer_windows=[0,32] seed=1,2,3,4,5
  # QDecay without the penalty, without the cutoff, and with neither.
  - model.encoding=alibi+qdecay model.qdecay.cutoff=12 seed=1,2,3
  - model.encoding=alibi+qdecay train.reach_penalty=0.3 model.qdecay.cutoff=0 seed=1,2,3
  - model.encoding=alibi+qdecay,alibi seed=1,2,3
  # For the papers' claims: a gate that never reaches 0, and GAPE added to the RoPE model.
  - model.encoding=alibi+qdecay model.qdecay.gate=sigmoid seed=1,2,3
  - init_from=[model.encoding=rope] model.encoding=rope+gape model.gape.gain=1
    train.only_gates=true train.gate_lr_multiplier=10 train.steps=400 seed=1,2,3
    evaluation.length_scale=none

  # The other rows add evaluations to those runs. First, at 64K, where a dense model is slow.
  - model.encoding=alibi+qdecay train.reach_penalty=0.3 model.qdecay.cutoff=12 seed=1,2,3,4,5
    evaluation.tasks=lookup evaluation.lengths=[16k,64k] evaluation.samples=4
  - model.encoding=rope,nope,fox,p-rope+gape,nope+gape seed=1,2,3,4,5
    evaluation.tasks=lookup evaluation.lengths=[16k,64k] evaluation.samples=4
  - model.layer_encodings=[nope,rope] model.layer_windows=[0,32] seed=1,2,3,4,5
    evaluation.tasks=lookup evaluation.lengths=[16k,64k] evaluation.samples=4
  - model.encoding=alibi+qdecay model.qdecay.cutoff=12 seed=1,2,3
    evaluation.tasks=lookup evaluation.lengths=[16k,64k] evaluation.samples=4
  - model.encoding=alibi+qdecay train.reach_penalty=0.3 model.qdecay.cutoff=0 seed=1,2,3
    evaluation.tasks=lookup evaluation.lengths=[16k,64k] evaluation.samples=4
  - model.encoding=alibi+qdecay,alibi seed=1,2,3
    evaluation.tasks=lookup evaluation.lengths=[16k,64k] evaluation.samples=4
  - model.encoding=alibi+qdecay model.qdecay.gate=sigmoid seed=1,2,3
    evaluation.tasks=lookup evaluation.lengths=[16k,64k] evaluation.samples=4
  # Both layers' pairs. A plain lookup runs the last layer for its questions alone.
  - model.encoding=alibi+qdecay train.reach_penalty=0.3 model.qdecay.cutoff=12 seed=1,2,3,4,5
    evaluation.tasks=lookup:inside evaluation.lengths=64k evaluation.samples=1
  - model.encoding=fox,p-rope+gape,nope+gape seed=1,2,3,4,5
    evaluation.tasks=lookup:inside evaluation.lengths=64k evaluation.samples=1
  - model.encoding=alibi+qdecay model.qdecay.cutoff=12 seed=1,2,3
    evaluation.tasks=lookup:inside evaluation.lengths=64k evaluation.samples=1
  - model.encoding=alibi+qdecay train.reach_penalty=0.3 model.qdecay.cutoff=0 seed=1,2,3
    evaluation.tasks=lookup:inside evaluation.lengths=64k evaluation.samples=1
  - model.encoding=alibi+qdecay,alibi seed=1,2,3
    evaluation.tasks=lookup:inside evaluation.lengths=64k evaluation.samples=1
  - model.encoding=alibi+qdecay model.qdecay.gate=sigmoid seed=1,2,3
    evaluation.tasks=lookup:inside evaluation.lengths=64k evaluation.samples=1
  # YaRN, stretched to the longest length of each evaluation.
  - model.encoding=rope seed=1,2,3,4,5 evaluation.rope_scaling=yarn evaluation.rope_factor=16
  - model.encoding=rope seed=1,2,3,4,5 evaluation.rope_scaling=yarn evaluation.rope_factor=512
    evaluation.tasks=lookup evaluation.lengths=[16k,64k] evaluation.samples=4
  # QDecay without the length scale.
  - model.encoding=alibi+qdecay train.reach_penalty=0.3 model.qdecay.cutoff=12 seed=1,2,3
    evaluation.length_scale=none
  - model.encoding=alibi+qdecay train.reach_penalty=0.3 model.qdecay.cutoff=12 seed=1,2,3
    evaluation.length_scale=none evaluation.tasks=lookup evaluation.lengths=[16k,64k]
    evaluation.samples=4
  # The papers have no length scale. PCD's paper makes its smaller base 1 here, and our default 100.
  - model.encoding=alibi+qdecay,alibi,p-rope+gape,nope+gape seed=1,2,3
    evaluation.length_scale=none
  - model.encoding=rope seed=1,2,3 evaluation.length_scale=none
    evaluation.decoders=[greedy,pcd:ratio=1e-4,pcd:ratio=0.01]
  - model.encoding=rope seed=1,2,3 evaluation.length_scale=none evaluation.rope_scaling=yarn
    evaluation.rope_factor=16
  - model.encoding=alibi+qdecay seed=1,2,3 evaluation.tasks=lookup evaluation.gate_floor=1
  - model.encoding=p-rope+gape seed=1,2,3 evaluation.tasks=lookup:inside evaluation.lengths=128
    evaluation.samples=8
