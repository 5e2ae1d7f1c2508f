"""The hook and the quick commands beside stock DeepSpeed, in the cpu environment."""

import functools
import http.server
import json
import threading
from statistics import median

import lab
from benchmarks.row import Row
from benchmarks.timing import cost, stock
from dsprebuild.model.cpu import level_name
from dsprebuild.node.cpu import cpu_level
from support.processes import run, start
from support.server import serving

# The hook sets itself up while DeepSpeed is imported. Doing that first lets us time it.
_LOADS = """
import json, sys, time, torch
def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
set_up = timed(lambda: "dsprebuild" in sys.modules and __import__("dsprebuild.hook.loader").hook.loader.loader())
from deepspeed.ops import op_builder
times = [timed(getattr(op_builder, name)().load) for name in sys.argv[1:]]
print(json.dumps([set_up + times[0], *times[1:]]))
"""
_STEPS = """
import json, statistics, time, torch
from deepspeed.ops.op_builder import CPUAdamBuilder
op = CPUAdamBuilder().load()
op.create_adam(0, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, False)
def step_time(dtype):
    tensors, times = [torch.rand(20_000_000).to(dtype) for _ in range(4)], []
    for number in range(1, 41):
        started = time.perf_counter()
        op.adam_update(0, number, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, *tensors)
        times.append(time.perf_counter() - started)
    return statistics.median(times)
print(json.dumps([step_time(torch.float32), step_time(torch.bfloat16)]))
"""


def measure(scratch):
    base = lab.environment("cpu")
    prefix = lab.install(lab.clone(base, scratch / "env"), "--compile-bytecode", f"{lab.build_wheel(scratch)}[build]")
    plain = lab.clone(prefix, scratch / "plain", without=["dsprebuild_hook.pth"])
    command = prefix / "bin/dsprebuild"
    run(command, "keygen", scratch / "key")
    run(command, "init", "--cache", scratch / "cache", "--store", scratch / "store")
    build = [command, "build", "--accelerator", "cpu", "--cpu", level_name(cpu_level())]
    run(*build, variables={"DSPREBUILD_SIGNING_KEY": scratch / "key"})
    jit = stock(base, scratch / "jit")
    [first_jit] = _answer(base, _LOADS, jit, "CPUAdamBuilder")
    return [
        *_warm(prefix, base, jit),
        _start(prefix, plain),
        _cold(prefix, scratch, first_jit),
        _seconds("`build` with nothing to do", 2, *build),
        _seconds("`status`", 0.3, command, "status", "--accelerator", "cpu"),
        *_steps(prefix, base, jit),
        _ranks(prefix, scratch),
    ]


def _answer(prefix, program, variables, *arguments):
    output = run(prefix / "bin/python", "-c", program, *arguments, variables=variables).stdout
    return json.loads(output.splitlines()[-1])


def _ms(seconds):
    return f"{seconds * 1000:,.1f} ms"


def _warm(prefix, base, jit):
    run(prefix / "bin/dsprebuild", "fetch", "--accelerator", "cpu")
    ours = [_answer(prefix, _LOADS, {}, "CPUAdamBuilder", "CPULionBuilder") for _ in range(5)]
    first, further = map(median, zip(*ours, strict=True))
    theirs = median(_answer(base, _LOADS, jit, "CPUAdamBuilder")[0] for _ in range(3))
    work, peer = "first op from a warm store, all of the hook's time included", "`load()` with a warm JIT cache"
    ratio = theirs / first
    yield Row(work, peer, "50 times faster", _ms(first), _ms(theirs), f"{ratio:.0f} times", ratio >= 50)
    yield Row("a further op, its import included", "", "under 3 ms", _ms(further), "", "", further < 0.003)


def _start(prefix, plain):
    pairs = [[cost(each / "bin/python", "-c", "pass").wall for each in (prefix, plain)] for _ in range(200)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    work, more = "start of a Python that never imports DeepSpeed", median(a - b for a, b in pairs)
    return Row(work, "without dsprebuild", "under 1 ms more", _ms(ours), _ms(theirs), f"{_ms(more)} more", more < 1e-3)


def _cold(prefix, scratch, theirs):
    with serving(scratch / "cache") as url:
        signed = {"DSPREBUILD_CACHE": url, "DSPREBUILD_TRUSTED_KEYS": scratch / "key.pub"}
        stores = [{"DSPREBUILD_STORE": scratch / f"empty-{number}"} for number in range(3)]
        ours = median(_answer(prefix, _LOADS, signed | store, "CPUAdamBuilder")[0] for store in stores)
    work, ratio = "first op on an empty node, from the server, signatures on", theirs / ours
    return Row(
        work, "first JIT `load()`", "100 times faster", _ms(ours), _ms(theirs), f"{ratio:.0f} times", ratio >= 100
    )


def _seconds(work, limit, *command):
    taken = median(cost(*command).wall for _ in range(7))
    return Row(work, "", f"{limit} s", f"{taken:.2f} s", "", "", taken <= limit)


def _steps(prefix, base, jit):
    rounds = [_answer(prefix, _STEPS, {}) + _answer(base, _STEPS, jit) for _ in range(3)]
    times = list(map(median, zip(*rounds, strict=True)))
    for name, ours, theirs in zip(("fp32", "bf16"), times[:2], times[2:], strict=True):
        work, peer, ratio = f"`cpu_adam` step, 20M parameters, {name}", "the JIT's `-march=native` build", theirs / ours
        yield Row(work, peer, "0.95 of its speed", _ms(ours), _ms(theirs), f"{ratio:.2f}", ratio >= 0.95)


def _ranks(prefix, scratch):
    paths = []

    class Counting(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            paths.append(self.path)

    handler = functools.partial(Counting, directory=scratch / "cache")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        empty = {"DSPREBUILD_CACHE": f"http://127.0.0.1:{server.server_port}", "DSPREBUILD_STORE": scratch / "empty"}
        ranks = [
            start(prefix / "bin/python", lab.CHECKOUT / "ci/benchmarks/rank.py", variables=empty, stdin=-1)
            for _ in range(64)
        ]
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        errors = [rank.communicate()[1] for rank in ranks]
        server.shutdown()
    assert not any(rank.returncode for rank in ranks), errors
    wheels = sum(path.endswith(".whl") for path in paths)
    ours = f"{wheels} downloads, {len(paths)} requests"
    return Row("64 ranks on an empty node, two ops", "", "one download for each op", ours, "", "", wheels == 2)
