"""Reports of misses, as the nodes of `support.artifacts` would make them."""

import time

from dsprebuild.misses.claims import FAILED, Claimant
from dsprebuild.misses.progress import attempts_at
from dsprebuild.misses.report import MissReport
from dsprebuild.resolver.resolver import Miss
from support.artifacts import STACK


def make_report(op="fused_adam", **fields):
    usual = {"gpus": ("8.0",), "reason": "the cache has no build of it", "host": "gpu01", "last": time.time()}
    return MissReport(op, "cuda", STACK, "0.15.4", "x86-64-v3", **usual)._replace(**fields)


def fail(cache, report, error, log=""):
    """Leave what a worker leaves whose build has failed."""
    attempts = attempts_at(cache.storage, report)
    number = len(attempts.history()) + 1
    claim = attempts.take(number, Claimant("the worker 1 on build01", "", 0), 30)
    attempts.write(number, claim._replace(state=FAILED, error=error, log=log))


def obstacles(miss):
    """What keeps each build that is not revoked from fitting, the nearest first."""
    assert isinstance(miss, Miss), miss
    return [rejection.obstacle for rejection in miss.rejections]
