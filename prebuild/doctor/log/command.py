"""The build that cures a log's failure. People will run it, so it holds only validated names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ...accelerators.arch import Arch
from ...accelerators.cuda.archs import buildable_for, parse_archs, why_cuda_cannot_build
from ...errors import UsageError
from ...model.cpu import parse_levels
from ...model.ops import OpChoice
from ...model.request import PLACEHOLDER, BuildRequest, combine
from ...model.support import Versions, why_unsupported
from ...providers.catalog import why_release_unsupported
from .culprit import Culprit, failed_ops, ops_in_use
from .installs import package_in
from .rule import Role
from .scan import Hit, values
from .versions import release_in

NO_COMPILER_FOR_TORCH = "torch-compile-no-compiler"  # `fix` cures this with a compiler, and not with a build.

TRITON_HELPER = "triton_helper"


def build_request(
    hits: Mapping[str, Hit], reported: Sequence[Hit], culprit: Culprit, versions: Versions
) -> BuildRequest | None:
    """Return the build that cures the root cause, which is `reported[0]`, or None if no build cures its kind.

    Raise a UsageError that says why if a build would cure such a failure, but not this job's.
    """
    root = reported[0]
    if not root.rule.prebuilding_helps or (root.rule.role is Role.OWN and "suggested-no-build" in hits):
        return None
    if error := why_unsupported(versions):
        raise error
    if culprit is Culprit.PACKAGE and package_in(hits):
        return None  # `fix` builds a package that a log names only once the user has confirmed it.
    if root.rule.name == NO_COMPILER_FOR_TORCH:
        if not failed_ops(hits, reported):
            return None
        culprit = Culprit.DEEPSPEED  # One of its ops has failed too, and `fix` cures both.
    # `fix` builds Triton's helper, which importing DeepSpeed compiles. Only the job shows its launchers.
    if culprit is Culprit.TRITON and ("triton-launcher-code" in hits or "deepspeed-frame" not in hits):
        return BuildRequest(targets=combine((0,), ()), record=(PLACEHOLDER,))
    if culprit not in (Culprit.DEEPSPEED, Culprit.EXTENSION, Culprit.TRITON):
        raise _out_of_reach(hits, culprit)
    if culprit is Culprit.EXTENSION:
        return BuildRequest(targets=combine((0,), _buildable(_archs(hits, root), versions)), record=(PLACEHOLDER,))
    if error := why_release_unsupported(release_in(hits)):
        raise error
    if root.rule.name == "dsprebuild-miss":
        return _suggested(hits, root, versions)
    targets = combine((0,), _buildable(_archs(hits, root), versions))
    if culprit is Culprit.TRITON:
        return BuildRequest(OpChoice.of(TRITON_HELPER), targets, "cuda")
    # An op that has loaded can crash, but is not the one that failed to compile.
    ops = failed_ops(hits, reported) or (ops_in_use(hits) if root.rule.is_crash else ())
    return BuildRequest(OpChoice.of(*sorted(ops)), targets, versions.accelerator)


def _out_of_reach(hits: Mapping[str, Hit], culprit: Culprit) -> UsageError:
    """Return the reason why none of our builds helps this culprit."""
    if culprit is Culprit.PACKAGE:
        return UsageError("Installing a package is what failed, and the log does not name it.")
    if culprit is Culprit.FLASHINFER:
        return UsageError(
            "FlashInfer compiles its kernels with a JIT of its own.",
            fix="Its package flashinfer-jit-cache has them prebuilt.",
        )
    if culprit is Culprit.TORCH_COMPILE:
        return UsageError("torch.compile writes its code while the job runs, and that code is not DeepSpeed's.")
    if culprit is Culprit.UNKNOWN:
        return UsageError("The log does not show whose code failed.", fix="Pass all of it, with the traceback.")
    return UsageError("The code that failed is not DeepSpeed's, as far as the log shows.")


def _suggested(hits: Mapping[str, Hit], miss: Hit, versions: Versions) -> BuildRequest:
    """Return the build that a miss asked for. The hook knew its node better than the rest of the log can show."""
    levels = ",".join(values(hits, "cpu", "suggested-cpu") or values(hits, "cpu", "miss-node"))
    archs = _buildable(values(hits, "arch", "suggested-arch") or values(hits, "arch", "miss-node"), versions)
    return BuildRequest(
        OpChoice.of(*sorted(miss.values("op"))),
        combine(parse_levels(levels) if levels else (0,), archs, mixed="suggested-mixed" in hits),
        accelerator=versions.accelerator,
        toolchain="managed" if "suggested-managed" in hits else "auto",
    )


def _archs(hits: Mapping[str, Hit], root: Hit) -> list[str]:
    gpus = values(hits, "arch", "gpu", "miss-node")
    if root.rule.name == "no-kernel-image":
        return gpus  # The archs that the compiler was given are the ones that did not work.
    return root.values("arch") or values(hits, "arch", "compiled-arch") or gpus


def _buildable(texts: Iterable[str], versions: Versions) -> tuple[Arch, ...]:
    """Return the archs to build. One that torch's CUDA lacks is replaced by one whose code runs on that GPU."""
    joined = ";".join(texts)
    if not joined or versions.accelerator == "cpu" or versions.cuda == ():
        return ()
    archs = set()
    for arch in parse_archs(joined):
        if not versions.cuda or not (reason := why_cuda_cannot_build(versions.cuda, arch)):
            archs.add(arch)
        elif other := buildable_for(versions.cuda, arch):
            archs.add(other)
        else:
            raise UsageError(f"This torch's {reason}.", fix="Use a torch that was built with such a CUDA.")
    return tuple(sorted(archs))
