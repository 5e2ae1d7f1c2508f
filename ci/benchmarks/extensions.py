"""A recorded extension beside torch's own JIT, in the cpu environment."""

import json
import socket
from statistics import median

import lab
from benchmarks.row import Row
from benchmarks.timing import ms, stock
from support.extensions import told, write_project
from support.processes import dsprebuild, run

_LOADS = """
import time
times = []
for extra in (0, 1):
    started = time.perf_counter()
    cpp_extension.load(f"Toy{extra}", [f"{here}/src/module.cpp"], [f"-DEXTRA={extra}", f"-I{here}/include"])
    times.append(time.perf_counter() - started)
tell(*times)
"""
# The import's own time varies by far more than the hook adds, so the hook's part is timed directly.
_IMPORT = """
import sys, time, torch, types, setuptools
from dsprebuild.hook import Watcher
started = time.perf_counter()
Watcher.find_spec("torch.utils.cpp_extension", torch.utils.__path__)
print(time.perf_counter() - started)
"""


def measure(scratch):
    base = lab.environment("cpu")
    prefix = lab.install(lab.clone(base, scratch / "env"), "--compile-bytecode", lab.build_wheel(scratch))
    python, script = prefix / "bin/python", write_project(scratch / "project", _LOADS)
    ours = {"DSPREBUILD_CACHE": scratch / "cache", "DSPREBUILD_STORE": scratch / "store"}
    dsprebuild("build", "--record", "--", python, script, variables=ours)
    jobs = [(python, ours), (base / "bin/python", stock(base, scratch / "jit"))]
    rounds = [[told(run(each, script, variables=variables).stdout) for each, variables in jobs] for _ in range(6)][1:]
    for number, work in enumerate(("first extension from a warm store, with the hook's set-up", "a further extension")):
        mine, theirs = (median(times[side][number] for times in rounds) for side in (0, 1))
        peer = "`load()` with a warm JIT folder"
        yield Row(work, peer, ms(mine), ms(theirs), f"{theirs / mine:.1f} times")
    more = median(json.loads(run(python, "-c", _IMPORT).stdout) for _ in range(5))
    work = "import of `cpp_extension` by a process that loads no extension"
    yield Row(work, "", f"{ms(more)} more")
    yield silent_cache_row(prefix, script, scratch)


def silent_cache_row(prefix, script, scratch):
    """Torch's JIT folder is warm, so nearly all of a load's time is the wait."""

    def first_load(cache, store):
        variables = stock(prefix, scratch / "own-jit") | {"DSPREBUILD_CACHE": cache, "DSPREBUILD_STORE": store}
        return told(run(prefix / "bin/python", script, variables=variables).stdout)[0]

    _, usual = (first_load(scratch / "empty-cache", scratch / "empty-store") for _ in range(2))
    with socket.create_server(("127.0.0.1", 0)) as silent:  # The kernel accepts connections, and nobody reads them.
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        first, second = (first_load(url, scratch / "silent-store") for _ in range(2))
    work = "an extension, when the cache accepts connections and never answers"
    return Row(work, "an empty cache", f"{ms(first)} for a node's first process, {ms(second)} for its next", ms(usual))
