"""Queue a pipeline's stages as Slurm jobs, and watch them. docs/slurm.md is the manual."""
