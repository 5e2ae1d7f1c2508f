"""The hook and the quick commands beside stock DeepSpeed, in the cpu environment."""

import functools
import http.server
import json
import threading
from statistics import median, quantiles

import lab
from benchmarks.row import Row
from benchmarks.timing import cost, ms, stock
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from support.processes import run, start
from support.server import serving

# While DeepSpeed is imported, the hook sets itself up, patches it and answers its probes. All count for the first op.
_LOADS = """
import json, sys, time, torch
spent = [0]
def timed(action):
    def wrapper(*arguments, **options):
        before, started = spent[-1], time.perf_counter()
        result = action(*arguments, **options)
        spent[-1] = before + time.perf_counter() - started
        return result
    return wrapper
if hook := sys.modules.get("dsprebuild.hook"):
    find = hook.Watcher.find_spec
    def find_watched(name, *arguments):
        spec = find(name, *arguments)
        if name == "deepspeed.ops":
            patch = sys.modules["dsprebuild.providers.deepspeed.patch"]
            patch.apply, patch._ours = timed(patch.apply), timed(patch._ours)
            loader = hook.activation.loader_for("deepspeed")
            loader.is_available = timed(loader.is_available)
        return spec
    hook.Watcher.find_spec = lambda name, *rest: timed(find_watched)(name, *rest) if name in hook._WATCHED else None
from deepspeed.ops import op_builder
for name in sys.argv[1:]:
    timed(getattr(op_builder, name)().load)()
    spent.append(0)
print(json.dumps(spent[:-1]))
"""
# Both builds step the same tensors in one process, and take turns at going first.
_STEPS = """
import importlib.util, json, sys, time, torch
from deepspeed.ops.op_builder import CPUAdamBuilder
ops = [CPUAdamBuilder().load(), importlib.util.module_from_spec(importlib.util.spec_from_file_location(*sys.argv[1:]))]
ops[1].__spec__.loader.exec_module(ops[1])
assert ops[0].adam_update is not ops[1].adam_update
for side, op in enumerate(ops):
    op.create_adam(side, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, False)
def pairs(dtype):
    tensors = [torch.rand(20_000_000).to(dtype) for _ in range(4)]
    for number in range(1, 201):
        times = [0, 0]
        for side in (number % 2, 1 - number % 2):
            started = time.perf_counter()
            ops[side].adam_update(side, number, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, *tensors)
            times[side] = time.perf_counter() - started
        yield times
print(json.dumps({"fp32": list(pairs(torch.float32)), "bf16": list(pairs(torch.bfloat16))}))
"""


def measure(scratch):
    base = lab.environment("cpu")
    prefix = lab.install(lab.clone(base, scratch / "env"), "--compile-bytecode", f"{lab.build_wheel(scratch)}[build]")
    plain = lab.clone(prefix, scratch / "plain", without=["dsprebuild_hook.pth", "dsprebuild_hook.start"])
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
        _seconds("`build` with nothing to do", *build),
        _seconds("`status`", command, "status", "--accelerator", "cpu"),
        *_steps(prefix, next(scratch.glob("jit/**/cpu_adam.so"))),
        _ranks(prefix, scratch),
    ]


def _answer(prefix, program, variables, *arguments):
    output = run(prefix / "bin/python", "-c", program, *arguments, variables=variables).stdout
    return json.loads(output.splitlines()[-1])


def _warm(prefix, base, jit):
    run(prefix / "bin/dsprebuild", "fetch", "--accelerator", "cpu")
    rounds = [
        _answer(prefix, _LOADS, {}, "CPUAdamBuilder", "CPULionBuilder") + _answer(base, _LOADS, jit, "CPUAdamBuilder")
        for _ in range(7)
    ]
    first, further, theirs = map(median, zip(*rounds, strict=True))
    work, peer = "first op from a warm store, all of the hook's time included", "`load()` with a warm JIT cache"
    yield _faster(work, peer, first, theirs)
    yield Row("a further op, its import included", "", ms(further))


def _faster(work, peer, ours, theirs):
    return Row(work, peer, ms(ours), ms(theirs), f"{theirs / ours:.0f} times faster")


def _start(prefix, plain):
    pairs = [[cost(each / "bin/python", "-c", "pass").wall for each in (prefix, plain)] for _ in range(200)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    work, more = "start of a Python that never loads an op, with all providers", median(a - b for a, b in pairs)
    return Row(work, "without dsprebuild", ms(ours), ms(theirs), f"{ms(more)} more")


def _cold(prefix, scratch, theirs):
    with serving(scratch / "cache") as url:
        signed = {"DSPREBUILD_CACHE": url, "DSPREBUILD_TRUSTED_KEYS": scratch / "key.pub"}
        stores = [{"DSPREBUILD_STORE": scratch / f"empty-{number}"} for number in range(5)]
        ours = median(_answer(prefix, _LOADS, signed | store, "CPUAdamBuilder")[0] for store in stores)
    work = "first op on an empty node, from the server, signatures on"
    return _faster(work, "first JIT `load()`", ours, theirs)


def _seconds(work, *command):
    taken = median(cost(*command).wall for _ in range(7))
    return Row(work, "", f"{taken:.2f} s")


def _steps(prefix, jit_binary):
    for name, pairs in _answer(prefix, _STEPS, {}, "cpu_adam", jit_binary).items():
        low, middle, high = quantiles(theirs / ours for ours, theirs in pairs)
        work, peer = f"`cpu_adam` step, 20M parameters, {name}", "the JIT's `-march=native` build"
        result = f"{middle:.2f} of its speed (quartiles {low:.2f} and {high:.2f})"
        ours, theirs = map(median, zip(*pairs, strict=True))
        yield Row(work, peer, ms(ours), ms(theirs), result)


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
    return Row("64 ranks on an empty node, two ops", "", ours)
