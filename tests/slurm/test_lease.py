"""The lease, with threads for ranks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsprebuild.errors import BuildError, UnreachableError
from dsprebuild.messages import send_to
from dsprebuild.misses.claims import BUILDING, FAILED, Claim, Claimant, Died, Lease
from dsprebuild.model import document
from support.artifacts import open_cache
from support.faults import faulty_server
from support.server import serving
from support.slurm import until


class Ranks:
    def __init__(self, location, **flags):
        self.open = lambda: open_cache(location, **flags).storage
        self.said, self.attempts, self.built = [], 0, threading.Event()
        send_to(self.said.append)

    def once(self, work=lambda: None, *, limit=120, patience=60, started=None, job=""):
        def attempt():
            self.attempts += 1
            work()
            self.built.set()

        claimant = Claimant("a rank", job, started or time.time())
        lease = Lease(self.open(), "op-key", claimant, patience=patience)
        lease.once("op", attempt, self.built.is_set, limit)

    def eight(self, work):
        def once_all_wait():
            until(lambda: len(self.said) >= 7, "seven to wait")
            work()

        with ThreadPoolExecutor(8) as pool:
            return [future.exception() for future in [pool.submit(self.once, once_all_wait) for _ in range(8)]]

    def plant(self, data):
        self.open().write("builds/op-key/1.json", data)


@pytest.fixture
def ranks(tmp_path):
    return Ranks(tmp_path / "cache")


def fail():
    raise BuildError("op.cpp:1: error: \x1b[1mno\n" + "\N{BOMB}" * 20_000)


def die():
    raise Died


def test_one_of_eight_builds(ranks):
    assert ranks.eight(lambda: None) == [None] * 8
    assert ranks.attempts == 1


def test_over_http_all_get_the_error_and_a_later_job_tries_again(tmp_path):
    (tmp_path / "cache").mkdir()
    with serving(tmp_path / "cache", variables={"DSPREBUILD_TOKEN": "t" * 32}) as url:
        ranks = Ranks(url, token="t" * 32)
        assert all("op.cpp:1: error:" in str(error) for error in ranks.eight(fail))
        assert ranks.attempts == 1
        ranks.once()
        assert ranks.built.is_set()


def test_a_failure_holds_for_late_ranks_of_its_job(ranks):
    early = time.time()
    for late in ({"job": "7.0"}, {"started": early}, {"job": "7.0"}):
        with pytest.raises(BuildError, match=r"op\.cpp:1"):
            ranks.once(fail, **late)
    assert ranks.attempts == 1
    ranks.once(job="8.0")
    assert ranks.built.is_set()


@pytest.mark.parametrize("failed_at", [1000, 90_000])
def test_an_old_failure_or_one_from_a_wrong_clock_holds_for_nobody(failed_at):
    assert not Claim(FAILED, job="7.0", time=failed_at).concerns(Claimant("me", "7.0", 0), now=10_000)


@pytest.mark.parametrize(
    "data",
    [document.dump(**Claim(BUILDING, "a ghost", patience=0.2)._asdict()), b"{", b"x" * 10**5],
    ids=["silent", "cut", "huge"],
)
def test_a_silent_or_damaged_claim_is_passed_over(ranks, data):
    ranks.plant(data)
    ranks.once()
    assert ranks.attempts == 1


def test_a_holder_keeps_its_claim_changing(ranks):
    def read():
        return ranks.open().read("builds/op-key/1.json")

    def watch():
        first = read()
        until(lambda: read() != first, "a heartbeat")

    ranks.once(watch, patience=0.1)
    assert b'"state":"done"' in read()


def test_a_wait_has_a_limit(ranks):
    ranks.plant(document.dump(**Claim(BUILDING, "a slow rank", patience=600)._asdict()))
    with pytest.raises(BuildError, match="DSPREBUILD_BUILD_WAIT"):
        ranks.once(limit=0.3)
    assert ranks.attempts == 0 and "a slow rank" in ranks.said[0]


def test_a_server_that_answers_for_every_path_is_named_at_once(tmp_path):
    with faulty_server(tmp_path) as server:
        server.fail("welcome", below="")
        with pytest.raises(UnreachableError, match="answers for files"):
            Ranks(server.url).once()
        assert len(server.requests) == 2


def test_work_whose_result_never_shows_is_not_repeated_for_ever(ranks):
    lease = Lease(ranks.open(), "op-key", Claimant("a rank", "", 0), patience=60)
    with pytest.raises(BuildError, match="DSPREBUILD_BUILD_WAIT"):
        lease.once("op", lambda: None, lambda: False, limit=0.1)


def test_work_that_is_always_killed_is_given_up(ranks):
    with pytest.raises(BuildError, match="killed 3 times"):
        ranks.once(die)
    assert ranks.attempts == 3
