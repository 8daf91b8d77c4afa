# The study of docs/results.md: `pretrain sweep study --jobs 2`.
data:
  validation_share: 0.1
  sources:
    text: {path: data/study/text, inputs: "builtin:python", weight: 1}
    facts: {path: data/study/facts, inputs: builtin:facts/documents=10000/length=128, weight: 2}
    # Without short examples, whose answers are dense, recall takes far longer to be learned.
    short: {path: data/study/short, inputs: builtin:facts/documents=30000/length=32, weight: 2}
model:
  slope_order: standard  # as when its results were measured
  layers: 2
  width: 64
  heads: 4
  mlp_width: 128
train:
  steps: 1600
  seq_len: 128
  global_batch: 8
  lr: 6e-3
  schedule: wsd
  cooldown: 0.3
  final_lr: 0
validation:
  every: 400
  sequences: 128
checkpoint:
  every: 400
  keep: 1
evaluation:
  tasks: [perplexity, facts, "perplexity:inside", "facts:inside"]
  lengths: [128, 256, 512, 1k, 2k]
  samples: 110
sweep:
  - model.encoding=rope,alibi,alibi+qdecay,p-rope+gape seed=0,1,2
  - model.encoding=nope,p-rope,fox,fox+qdecay,rope+gape,nope+gape seed=0
  - model.encoding=alibi+qdecay model.qdecay.gate=sigmoid,softplus seed=0,1,2
  - model.encoding=alibi+qdecay model.qdecay.floor=1 seed=0,1,2
  # These add evaluations to runs above. Under the floor, no query may weaken its decay.
  - model.encoding=alibi+qdecay seed=0,1,2 evaluation.tasks=facts evaluation.gate_floor=1
  - model.encoding=alibi+qdecay seed=0,1,2 evaluation.tasks=[facts,facts:salience]
    evaluation.lengths=[128,256,512] evaluation.decoders=[greedy,pcd]
  # Does the length scale need a gate that reaches 0?
  - model.encoding=alibi+qdecay model.qdecay.gate=sigmoid,softplus seed=0,1,2 evaluation.tasks=facts
    evaluation.length_scale=reach evaluation.lengths=2k
  - model.encoding=alibi+qdecay model.qdecay.floor=1 seed=0,1,2 evaluation.tasks=facts
    evaluation.length_scale=reach evaluation.lengths=2k
  # The paper's ratio makes the smaller base 1 here. The default makes it 100.
  - model.encoding=rope seed=0,1,2 evaluation.tasks=[facts,facts:salience]
    evaluation.lengths=[128,256,512] evaluation.decoders=[greedy,pcd:ratio=1e-4,pcd:ratio=0.01]

  # The main rows, with distractors and with the length scale: to 2K, and on fewer samples at 16K.
  - model.encoding=nope,fox,fox+qdecay seed=1,2
  - model.encoding=rope,nope,alibi,fox,alibi+qdecay,fox+qdecay,p-rope+gape seed=0,1,2
    evaluation.tasks=facts_multikey
  - model.encoding=rope,nope,alibi,fox,alibi+qdecay,fox+qdecay,p-rope+gape seed=0,1,2
    evaluation.tasks=[perplexity,facts,facts_multikey] evaluation.length_scale=reach
  - model.encoding=rope,nope,alibi,fox,alibi+qdecay,fox+qdecay,p-rope+gape seed=0,1,2
    evaluation.tasks=[facts,facts_multikey] evaluation.length_scale=null,reach
    evaluation.lengths=16k evaluation.samples=11
  # YaRN, stretched to the longest length of each evaluation.
  - model.encoding=rope seed=0,1,2 evaluation.rope_scaling=yarn evaluation.rope_factor=16
    evaluation.tasks=[perplexity,facts,facts_multikey] evaluation.length_scale=null,reach
  - model.encoding=rope seed=0,1,2 evaluation.rope_scaling=yarn evaluation.rope_factor=128
    evaluation.tasks=[facts,facts_multikey] evaluation.length_scale=null,reach
    evaluation.lengths=16k evaluation.samples=11
  # One global NoPE layer to three windowed RoPE layers, and so twice the others' depth.
  # With the global layer last, it learns to recall only within the window.
  - model.layers=4 model.layer_encodings=[nope,rope,rope,rope] model.layer_windows=[0,32,32,32]
    seed=0,1,2 evaluation.tasks=[perplexity,facts,facts_multikey] evaluation.length_scale=null,reach
  - model.layers=4 model.layer_encodings=[nope,rope,rope,rope] model.layer_windows=[0,32,32,32]
    seed=0,1,2 evaluation.tasks=[facts,facts_multikey] evaluation.length_scale=null,reach
    evaluation.lengths=16k evaluation.samples=11
  # The retrofit: GAPE is added to the RoPE model, and only its gates are trained.
  - init_from=[model.encoding=rope] model.encoding=rope+gape model.gape.gain=1
    train.only_gates=true train.gate_lr_multiplier=10 train.steps=400
    seed=0,1,2 evaluation.tasks=[perplexity,facts,facts_multikey] evaluation.length_scale=null,reach
  - init_from=[model.encoding=rope] model.encoding=rope+gape model.gape.gain=1
    train.only_gates=true train.gate_lr_multiplier=10 train.steps=400
    seed=0,1,2 evaluation.tasks=[facts,facts_multikey] evaluation.length_scale=null,reach
    evaluation.lengths=16k evaluation.samples=11
  # The four that recall best at 2K with the scale, in docs/results.md.
  - model.encoding=alibi+qdecay,fox+qdecay,nope seed=0,1,2
    evaluation.tasks=facts evaluation.length_scale=reach evaluation.lengths=64k evaluation.samples=22
  - model.encoding=rope seed=0,1,2 evaluation.rope_scaling=yarn evaluation.rope_factor=512
    evaluation.tasks=facts evaluation.length_scale=reach evaluation.lengths=64k evaluation.samples=22
