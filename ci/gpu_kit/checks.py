"""The checks. A new one is a row of `table`, with a function here and, if it needs torch, a script in `jobs/`."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

from .runner import ALONE, Check, expect
from .workspace import WHEELS

ARCHS = "8.0;9.0"
OPTIMIZERS = ("fused_adam", "fused_lamb", "fused_lion", "cpu_adam")
INFERENCE = "transformer_inference"
COMPILE_SECONDS = 380
PACKAGE_SECONDS = 480  # One of causal-conv1d's files takes minutes by itself.


def table(*, is_rehearsal):
    """Checks start in this order as cores come free, so the longest stand first."""

    def builds(*ops):
        return tuple(f"build-{op}" for op in ops)

    def compiling(name, function, cores=2, **arguments):
        return Check(name, partial(function, **arguments), ("environment",), COMPILE_SECONDS, cores)

    def training(name, op, *arguments):
        needs = builds("for-cpu" if is_rehearsal else op)
        return Check(name, partial(train, op=op, arguments=arguments), needs, seconds=150)

    def comparing(op):
        return Check(f"compare-{op}", partial(compare, op=op), (f"build-{op}", f"jit-{op}"), cores=ALONE)

    return [
        Check("environment", environment),
        Check("package", package, ("environment",), PACKAGE_SECONDS, cores=3),
        compiling(f"build-{INFERENCE}", build, cores=6, op=INFERENCE),
        *(compiling(f"build-{op}", build, op=op) for op in OPTIMIZERS),
        *(compiling(f"jit-{op}", jit, op=op) for op in OPTIMIZERS),
        Check("host", host, ("environment",), seconds=180),
        compiling("refuse-8.0", refuse_older_code),
        compiling("run-8.0+PTX", run_ptx),
        *([compiling("build-for-cpu", build_for_cpu)] if is_rehearsal else []),
        Check("hiding", hiding, ("environment",)),
        training("zero2", "fused_adam", "train_zero2", "none"),
        training("zero2-offload", "cpu_adam", "train_zero2", "cpu"),
        training("trainer", "fused_adam", "train_huggingface"),
        training("lightning", "cpu_adam", "train_lightning"),
        compiling("recorded-extension", recorded_extension),
        Check("triton-kernel", triton_kernel, ("environment",), seconds=150),
        Check("served-kernels", served_kernels, ("environment",), seconds=300),
        Check("inference", inference, builds(INFERENCE)),
        Check("cuda-untouched", cuda_untouched, builds(*OPTIMIZERS, INFERENCE)),
        Check("verify", verify, builds(*OPTIMIZERS), seconds=150),
        Check("build-with-gpu", build_with_gpu, builds("fused_adam"), seconds=150),
        *map(comparing, OPTIMIZERS),
    ]


def environment(workspace, attempt):
    attempt.facts["installed"] = workspace.create(attempt)
    attempt.ran.append("Made an environment over the host's, with DeepSpeed and dsprebuild from the kit.")


def host(workspace, attempt):
    """No check needs this one, so a host that differs from what we assume still gets all the others."""
    for compiler in ("g++", f"{workspace.variables().get('CUDA_HOME')}/bin/nvcc"):
        lines = attempt.run(compiler, "--version").splitlines()
        attempt.facts[os.path.basename(compiler)] = next((line for line in lines if "release" in line), lines[0])
    workspace.job(attempt, "host")


def build(workspace, attempt, op, archs=ARCHS, cache="main"):
    """The GPU is hidden, as on a login node, so a fault in the builder's own GPU checks can't stop the rest."""
    _build(workspace, attempt, op, "--arch", archs, cache=cache, sees_gpu=False)
    attempt.ran.append(f"Built, audited and published {op} for {archs}, with no GPU in sight.")


def build_for_cpu(workspace, attempt):
    """A rehearsal trains on DeepSpeed's cpu accelerator, which has ops of its own."""
    ops = "fused_adam,cpu_adam,deepspeed_shm_comm"
    _build(workspace, attempt, ops, "--accelerator", "cpu", cache="cpu", sees_gpu=False)
    attempt.ran.append(f"Built {ops} for the cpu accelerator.")


def build_with_gpu(workspace, attempt):
    """This reuses the objects of the first build, so that little but the builder's own checks runs."""
    [checks] = _build(workspace, attempt, "fused_adam", "--arch", ARCHS, cache="with-gpu", folder="build-fused_adam")
    _expect_runs(workspace, attempt, "`dsprebuild build`", {"fused_adam": checks})


def _build(workspace, attempt, ops, *arguments, folder=None, **variables):
    """Returns what each published binary has passed. Builds that share a folder take turns, so each has its own."""
    level = "v4" if "avx512vl" in Path("/proc/cpuinfo").read_text() else "v3"
    options = ["--ops", ops, "--cpu", level, "--toolchain", "system", "--jobs", attempt.cores, *arguments]
    folder = workspace.kept / "build" / (folder or attempt.name)
    published = workspace.dsprebuild(attempt, "build", *options, DSPREBUILD_BUILD_DIR=folder, **variables)["published"]
    attempt.facts["published"] = [{key: each[key] for key in ("op", "id", "checks")} for each in published]
    expect({each["op"] for each in published} >= set(ops.split(",")), f"The build did not publish all of {ops}.")
    return [each["checks"] for each in published]


def jit(workspace, attempt, op):
    # torch would wait for ever for the lock of a run that was killed.
    (workspace.kept / "jit" / op / "lock").unlink(missing_ok=True)
    workspace.stock_job(attempt, "load", op)
    expect((workspace.kept / "jit" / op / f"{op}.so").exists(), f"Stock JIT left no {op}.so.")


def refuse_older_code(workspace, attempt):
    build(workspace, attempt, "fused_adam", "8.0", cache="8.0")
    events = workspace.hidden_job(attempt, "refusal", cache="8.0")
    found = [(event["event"], event["op"]) for event in events]
    expect(found == [("miss", "fused_adam")], f"The audit log has {found}, not one miss.")


def run_ptx(workspace, attempt):
    build(workspace, attempt, "fused_adam", "8.0+PTX", cache="ptx")
    workspace.hidden_job(attempt, "optimizer", "fused_adam", "torch", loads=["fused_adam"], cache="ptx")


def hiding(workspace, attempt):
    """The control for every check that hides the compilers: without the hook, such a job can't get an op."""
    compilers = [shutil.which("g++"), f"{workspace.variables().get('CUDA_HOME')}/bin/nvcc"]
    workspace.hidden_job(attempt, "no_compiler", *compilers, DSPREBUILD_DISABLE=1)


def train(workspace, attempt, op, arguments):
    on_cpu = {"cache": "cpu", "DS_ACCELERATOR": "cpu", "sees_gpu": False} if workspace.is_rehearsal else {}
    workspace.hidden_job(attempt, *arguments, loads=[op], **on_cpu)


def recorded_extension(workspace, attempt):
    """It is recorded with the GPU hidden, as on a login node."""
    [op] = _record(workspace, attempt, "extension", "--arch", ARCHS, sees_gpu=False)
    workspace.hidden_job(attempt, "extension", loads=[op], **_recorded(workspace, attempt, "node"))


def package(workspace, attempt):
    """causal-conv1d is built from its source with the GPU hidden, installed by pip, and run with no compiler."""
    wanted = ["--package", next(WHEELS.glob("causal_conv1d-*.tar.gz")), "--arch", "9.0"]
    variables = {"cache": attempt.name, "sees_gpu": False, "DSPREBUILD_BUILD_DIR": workspace.kept / "build/package"}
    workspace.dsprebuild(attempt, "build", *wanted, "--toolchain", "system", "--jobs", attempt.cores, **variables)
    attempt.ran.append("Built, audited and published causal-conv1d for 9.0, with no GPU in sight.")
    pins = workspace.dsprebuild(attempt, "pin", *wanted, "--urls", **variables)["requirements"]
    pip, folder = next(WHEELS.glob("pip-*.whl")) / "pip", workspace.folder(attempt) / "site"
    options = ["--no-index", "--no-deps", "--target", folder]
    attempt.run(workspace.python, pip, "install", *options, *pins, variables=workspace.variables())
    workspace.hidden_job(attempt, "package", folder)


def triton_kernel(workspace, attempt):
    """The job needs no C compiler. Triton asks its own ptxas for its version."""
    driver = workspace.driver_for_triton(attempt)
    ops = _record(workspace, attempt, "triton_kernel", **driver)
    expect("triton_helper" in ops and len(ops) == 3, f"It published {ops}, not the helper, a launcher and a pack.")
    variables = _recorded(workspace, attempt, "node") | driver | {"KIT_ALLOWED": "ptxas"}
    workspace.hidden_job(attempt, "triton_kernel", loads=ops, **variables)


def served_kernels(workspace, attempt):
    """An empty node launches recorded kernels, also under torch.compile. It compiles none."""
    packs = [op for op in _record(workspace, attempt, "served_kernels") if op.startswith("kernels_")]
    expect(len(packs) == 1, f"It published {packs}, not one pack.")
    variables = _recorded(workspace, attempt, "node") | {"KIT_ALLOWED": "ptxas"}
    workspace.hidden_job(attempt, "served_kernels", loads=packs, **variables)
    groups = list((workspace.folder(attempt) / "compiled").rglob("__grp__*"))
    compiled = [group.name for group in groups if packs[0] not in group.read_text()]
    expect(groups and not compiled, f"Of {len(groups)} entries in Triton's cache, these came from no pack: {compiled}")
    expect(not attempt.facts["benchmarked"], "Triton's autotuner measured its configurations again.")
    attempt.ran.append(f"All {len(groups)} of the job's kernels and autotune results came from the pack.")


def _recorded(workspace, attempt, store):
    folder = workspace.folder(attempt)
    return {"cache": attempt.name, "DSPREBUILD_STORE": folder / store, "DSPREBUILD_ON_EXTENSION_MISS": "error"}


def _record(workspace, attempt, script, *arguments, **variables):
    """Returns the ops that were published."""
    variables |= _recorded(workspace, attempt, "builder") | {
        "DSPREBUILD_BUILD_DIR": workspace.kept / "build" / attempt.name
    }
    options = ["--toolchain", "system", "--jobs", attempt.cores, *arguments, "--json", "--record", "--"]
    report = workspace.job(
        attempt, script, launcher=[workspace.prefix / "bin/dsprebuild", "build", *options], **variables
    )
    ops = [each["op"] for each in json.loads(report)["published"]]
    attempt.ran.append(f"Recorded and published {', '.join(ops)}.")
    return ops


def inference(workspace, attempt):
    workspace.hidden_job(attempt, "inference", loads=[INFERENCE])


def cuda_untouched(workspace, attempt):
    """It has a store of its own, so that it sees both the first fetch of each op and a warm load."""
    ops = [*OPTIMIZERS, INFERENCE]
    store = workspace.folder(attempt) / "store"
    for _ in ("cold", "warm"):
        workspace.hidden_job(attempt, "cuda_untouched", *ops, loads=ops, DSPREBUILD_STORE=store)


def verify(workspace, attempt):
    trials = workspace.dsprebuild(attempt, "verify", "--run", "--ops", ",".join(OPTIMIZERS))["ops"]
    _expect_runs(workspace, attempt, "`dsprebuild verify --run`", {each["op"]: each["passed"] for each in trials})


def _expect_runs(workspace, attempt, command, checks_by_op):
    for op, checks in checks_by_op.items():
        attempt.ran.append(f"{command} says of {op}: {', '.join(checks)}.")
        attempt.gpu_code_ran |= any(check.endswith("on a GPU") for check in checks)
        wanted = "ran fp32" if op == "cpu_adam" else "loaded" if workspace.is_rehearsal else "ran fp32 on a GPU"
        expect(wanted in checks, f"{command} does not say {wanted!r} of {op}.")


def compare(workspace, attempt, op):
    results = workspace.folder(attempt) / "stock.pt"
    threads = {"OMP_NUM_THREADS": min(4, attempt.cores)}
    workspace.stock_job(attempt, "optimizer", op, "save", results, **threads)
    workspace.hidden_job(attempt, "optimizer", op, "compare", results, loads=[op], **threads)
