"""Waiting for a job array, with a clock and a squeue that stand in for hours and for NFS."""

from pathlib import Path

import pytest

from dsprebuild.slurm import array
from dsprebuild.slurm.commands import SlurmError


class Clock:
    now = 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(array, "time", Clock())
    return array.time


@pytest.fixture
def wait(clock, tmp_path, monkeypatch):
    """Waits for job 7, of which `squeue()` gives the listing. Returns the part's last state."""

    def wait(squeue):
        monkeypatch.setattr(array, "ask", lambda *command: squeue())
        [(_, state)] = array.wait_for_tasks("7", {"7": tmp_path / "result"}, 24)
        return state

    return wait


@pytest.mark.parametrize("listing", ["7|COMPLETED|None", ""])
def test_a_result_that_nfs_hides_for_a_minute_is_waited_for(wait, clock, tmp_path, capsys, listing):
    def squeue():
        if clock.now > 61:
            (tmp_path / "result").touch()
        return listing

    wait(squeue)
    assert (tmp_path / "result").exists()
    assert capsys.readouterr().err.count("most 90 s") == 1


def test_the_folder_is_refreshed_before_each_look(wait, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "chmod", lambda folder, mode: (folder / "result").touch())
    assert wait(lambda: "7|COMPLETED|None") == "COMPLETED"
    assert clock.now < 1


@pytest.mark.parametrize(("state", "least", "most"), [("COMPLETED", 90, 100), ("OUT_OF_MEMORY", 15, 20)])
def test_a_part_without_a_result_is_given_up_sooner_if_slurm_says_that_it_failed(wait, clock, state, least, most):
    assert wait(lambda: f"7|{state}|None") == state
    assert least < clock.now < most


def test_a_job_that_never_starts_is_explained_once_and_given_up_after_a_day(wait, clock, capsys):
    with pytest.raises(SlurmError, match="24 hours"):
        wait(lambda: "CLUSTER: other\n7|PENDING|ReqNodeNotAvail, Reserved for maintenance")
    [said] = capsys.readouterr().err.splitlines()
    assert "Reserved for maintenance" in said and round(clock.now / 3600) == 24


def test_a_silent_controller_is_waited_for_aloud_and_not_for_ever(wait, clock, capsys):
    def squeue():
        raise SlurmError("Unable to contact slurm controller")

    with pytest.raises(SlurmError, match="Unable to contact"):
        wait(squeue)
    assert capsys.readouterr().err.count("most 300 s") == 1 and 300 < clock.now < 330
