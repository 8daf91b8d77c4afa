"""Run one test's body on a GPU and, so that it cannot break unseen, on machines that have none."""

import pytest
import torch

# Beside a GPU, Triton's interpreter is off and a rank would take the GPU.
_WITHOUT_A_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="it runs on the GPU here")


def on_devices(names, *, cpu, cuda):
    """Parametrise by `device` and `names`, with a few small cases for the CPU."""
    cases = [pytest.param("cpu", *case, marks=_WITHOUT_A_GPU) for case in cpu]
    cases += [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in cuda]
    return pytest.mark.parametrize(["device", *names.split()], cases)
