"""Mirror a run's folder in MLflow or TensorBoard. Only a process that uploads imports those."""

from .mirror import mirroring, tracking_uri

__all__ = ["mirroring", "tracking_uri"]
