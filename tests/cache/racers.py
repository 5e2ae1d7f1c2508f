"""Run as `racers.py LOCATION FOLDER MODE`: sixteen publishers at once, of which every other one is killed.

Prints the id of each artifact whose publishing finished. The MODE "careless" takes away locks and conditional writes.
"""

import fcntl
import itertools
import os
import signal
import sys
from pathlib import Path

import dsprebuild.cache.storage.http
import dsprebuild.cache.storage.s3  # noqa: F401 (once, before the forks)
from dsprebuild.cache.publisher import Publisher
from support.artifacts import STACK, make_artifact, make_wheel, open_cache

RACERS, ARTIFACTS_EACH = 16, 3


def drop_conditions(params, **context):
    params.pop("IfMatch", None)
    params.pop("IfNoneMatch", None)


def die_after(storage, writes):
    counter = itertools.count(1)

    def fatal(write):
        def wrapper(*arguments, **options):
            result = write(*arguments, **options)
            if next(counter) == writes:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return wrapper

    for name in ["_put"] if storage.is_remote else ["create", "write"]:
        setattr(storage, name, fatal(getattr(storage, name)))


def race(number, cache, folder):
    """All share two environments, two ops and their pages, and so contend for every index."""
    if number % 2:
        die_after(cache.storage, 1 + number // 2)
    for turn in range(ARTIFACTS_EACH):
        binary = f"{number} {turn}".encode()
        environment = STACK._replace(torch_build=str(number // 4 % 2))
        artifact = make_artifact(("fused_adam", "cpu_adam")[number // 8], binary=binary, stack=environment)
        Publisher(cache).publish(*make_wheel(folder, artifact, binary))
        os.write(1, f"{artifact.id}\n".encode())


def main(location, folder, mode):
    cache = open_cache(location, token=os.environ.get("DSPREBUILD_TOKEN", "none"), timeout=120)
    if mode == "careless":
        fcntl.flock = lambda *arguments: None
        if location.startswith("s3:"):
            cache.storage._client.meta.events.register("provide-client-params.s3.PutObject", drop_conditions)
    gate, opener = os.pipe()
    children = []
    for number in range(RACERS):
        if not (child := os.fork()):
            os.close(opener)
            os.read(gate, 1)
            race(number, cache, Path(folder))
            os._exit(0)
        children.append(child)
    os.close(opener)
    ends = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert ends == [0, -signal.SIGKILL] * (RACERS // 2), ends


if __name__ == "__main__":
    main(*sys.argv[1:])
