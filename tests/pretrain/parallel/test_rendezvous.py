"""How ranks under srun find rank 0. `test_chain.py` has them do so on real Slurm."""

import os
import socket

import pytest

from pretrain.parallel.rendezvous import master_address


@pytest.fixture(autouse=True)
def under_srun(monkeypatch):
    """With no command of Slurm's to ask."""
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "RANK": "0", "PATH": ""}
    monkeypatch.setattr(os, "environ", step)


def test_the_others_learn_the_address_of_rank_0s_own_node(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node9")
    with master_address(tmp_path, 1):
        monkeypatch.setattr(socket, "gethostname", lambda: "node1")
        os.environ.update(RANK="1", MASTER_ADDR="")
        with master_address(tmp_path, 1):
            assert os.environ["MASTER_ADDR"] == "node9"
        os.environ["RANK"] = "0"
    assert not list(tmp_path.iterdir())


def test_the_address_of_an_earlier_start_is_not_taken(tmp_path):
    with master_address(tmp_path, 1):
        os.environ.update(RANK="1", MASTER_ADDR="", SLURM_RESTART_COUNT="1")
        with pytest.raises(OSError, match="must share this folder"), master_address(tmp_path, 0):
            pass


def test_a_users_own_address_stands(tmp_path):
    os.environ["MASTER_ADDR"] = "node3-ib"
    with master_address(tmp_path / "unused", 1):
        assert os.environ["MASTER_ADDR"] == "node3-ib"
    assert not list(tmp_path.iterdir())
