"""A job with small Triton kernels, on the stand-in driver. Its arguments are statements, which it runs in turn."""

import errno
import hashlib
import os
import random
import sys
import traceback
import types
from pathlib import Path

import triton
import triton.language as tl
import triton_driver
from triton_driver import Tensor, tell

STEP = tl.constexpr(1)
settings = types.ModuleType("settings")
settings.SCALE = 2


@triton.jit
def scaled(value):
    return value * settings.SCALE


@triton.jit
def add(values, AMOUNT: tl.constexpr):
    tl.store(values, scaled(tl.load(values)) + AMOUNT * STEP)


@triton.jit
def broken(values):
    tl.static_assert(False)


def run(*amounts):
    """Launch a kernel of its own for each amount."""
    return [add[(1,)](Tensor(), amount) for amount in amounts]


def tune():
    """Launch an autotuned kernel, and note the amount that won."""
    configs = [triton.Config({"AMOUNT": amount}) for amount in (101, 102, 103)]
    tuned = triton.autotune(configs, key=[], cache_results=True)(add)
    tuned[(1,)](Tensor())
    triton_driver.seen["winner"] = tuned.best_config.kwargs["AMOUNT"]


def alternate():
    """Launch one kernel as two jobs with other constants do, by turns. Then read each cubin as Inductor does."""
    kernels = []
    for settings.SCALE in (2, 3, 2, 3):
        kernels.append(triton.jit(add.fn)[(1,)](Tensor(), 1))
    cubins = [triton.runtime.cache.get_cache_manager(kernel.hash).get_file("add.cubin") for kernel in kernels]
    triton_driver.seen["by_hash"] = [hashlib.sha256(Path(cubin).read_bytes()).hexdigest() for cubin in cubins]


def describe_a_graph():
    """Note the key under which Inductor would cache a graph."""
    import torch
    from torch._inductor import codecache, compile_fx  # noqa: F401 - `torch.compile` imports it before any key.

    graph = torch.fx.symbolic_trace(torch.nn.ReLU())
    triton_driver.seen["graph"] = codecache.compiled_fx_graph_hash(graph, [], {}, [])[0]


def ranks(count, work):
    """Run `work(rank, barrier)` in forked ranks. Each tells what it saw, and the error that ended it."""
    import multiprocessing

    def main(rank):
        try:
            barrier.wait()
            work(rank, barrier)
            tell(error=None)
        except Exception as error:
            barrier.abort()
            traceback.print_exc()
            tell(error=errno.errorcode.get(getattr(error, "errno", None), type(error).__name__))

    (getattr(triton.runtime.cache, "triton_key", None) or triton.compiler.compiler.triton_key)()  # This takes a second.
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)
    processes = [context.Process(target=main, args=[rank]) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def fail_and_meet(rank, barrier):
    """Fail to compile, and keep the error with all its frames until every rank has failed too."""
    try:
        broken[(1,)](Tensor())
    except triton.CompilationError:
        barrier.wait(timeout=120)


def forbid_writes():
    """End the job if it writes, takes a lock or opens a socket from now on."""

    def audit(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write or event in ("os.mkdir", "fcntl.flock", "socket.connect"):
            traceback.print_stack()
            os._exit(77)

    sys.dont_write_bytecode = True
    sys.addaudithook(audit)


def fail_like_nfs(folder, seed):
    """Below `folder`, one read in 20 finds its file stale, and one removal in 5 finds it busy.

    Those are NFS's answers when another host has replaced a file, or still holds one. Here they need no such cause.
    """
    chance = random.Random(seed).random
    triton_driver.seen.update(faults=0, replaced=0)

    def audit(event, arguments):
        if event not in ("open", "os.rmdir", "os.remove", "os.rename") or not str(arguments[0]).startswith(folder):
            return
        if event == "os.rename":
            triton_driver.seen["replaced"] += os.path.isfile(arguments[1])
            return
        is_read = event == "open" and not arguments[2] & os.O_WRONLY
        code, rate = (errno.ESTALE, 0.05 * is_read) if event == "open" else (errno.EBUSY, 0.2)
        if chance() < rate:
            triton_driver.seen["faults"] += 1
            raise OSError(code, os.strerror(code), str(arguments[0]))

    sys.addaudithook(audit)


def race(rounds, stores):
    """Return the work of ranks on several nodes, which share a cache on NFS and need a new kernel in each round."""

    def work(rank, barrier):
        os.environ["DSPREBUILD_STORE"] = stores[rank % len(stores)]
        fail_like_nfs(os.environ["TRITON_CACHE_DIR"], rank)
        for amount in range(rounds):
            run(amount)
            barrier.wait()

    return work


if __name__ == "__main__":
    if "DSPREBUILD_RECORDER" in os.environ and "TEST_HONEST" not in os.environ:
        triton_driver.pass_for_a_gpu()
    for statement in sys.argv[1:]:
        exec(statement)
