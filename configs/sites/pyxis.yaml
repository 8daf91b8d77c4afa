# Jobs run in an Enroot image, through the Pyxis plugin, as on DGX clusters.
partition: batch
gpus_per_node: 8
gpu_request: gpus-per-node
cpus_per_task: 14
time: "4:00:00"
options: [--exclusive]  # only for the jobs that take all of a node's GPUs
container:
  runtime: pyxis
  image: /lustre/images/decay-pretrain.sqsh  # a file, or each node would pull the image anew
environment:
  NCCL_IB_TIMEOUT: 22
cpu:
  partition: cpu
  cpus: 32
