# Nodes of eight GPUs, with the environment on a shared file system. Copy it, and fill in your own.
account: my-project
partition: gpu
qos: normal

gpus_per_node: 8
gpu_request: gres     # --gres=gpu:8. Some sites want gpus-per-node, or none with --exclusive.
gpu_type: h100        # leave it out if a partition has one kind
cpus_per_task: 12     # a node's cores, divided by its GPUs
memory: 0             # all of a node's. A job on some of its GPUs gets their share.
time: "24:00:00"      # one start. Training saves and requeues itself until it is done.
save_seconds: 600     # enough for a step, a validation and a checkpoint

offline: true         # `submit` refuses until `pretrain fetch` has staged all downloads
setup:
  - module load gcc   # Triton builds its launcher in C
environment:
  NCCL_SOCKET_IFNAME: ib0   # the fast network, as `ip link` names it
  GLOO_SOCKET_IFNAME: ib0
  NCCL_DEBUG: WARN

# Preparing, exporting and reporting need no GPU.
cpu:
  partition: cpu
  cpus: 32
  memory: 64G
  time: "8:00:00"
