"""The build that cures a log's failure. People will run it, so it holds only validated names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ...accelerators.arch import Arch
from ...accelerators.cuda.archs import buildable_for, parse_archs, why_cuda_cannot_build
from ...errors import UsageError
from ...model.cpu import parse_levels
from ...model.ops import OpChoice
from ...model.request import BuildRequest, combine
from ...model.support import Versions, why_unsupported
from ...providers.catalog import why_release_unsupported
from .recording import PLACEHOLDER, TRITON_HELPER, TRITON_RULES, needs_recording
from .rule import Role
from .scan import Hit, values
from .versions import release_in


def build_request(hits: Mapping[str, Hit], reported: Sequence[Hit], versions: Versions) -> BuildRequest | None:
    """Return the build that cures the root cause, which is `reported[0]`, or None if no build cures its kind.

    Raise a UsageError that says why if a build would cure such a failure, but not this job's.
    """
    root = reported[0]
    is_miss = root.rule.name == "dsprebuild-miss"
    if not root.rule.prebuilding_helps or (root.rule.role is Role.OWN and "suggested-no-build" in hits):
        return None
    foreign, is_triton = is_foreign(hits, reported), root.rule.name in TRITON_RULES
    if needs_recording(hits, root, is_foreign=foreign):
        if error := why_unsupported(versions):
            raise error
        archs = () if is_triton else _buildable(_archs(hits, root), versions)
        return BuildRequest(targets=combine((0,), archs), record=(PLACEHOLDER,))
    if foreign and not is_triton:
        raise UsageError("The code that failed is not DeepSpeed's, so building DeepSpeed's ops cures nothing.")
    if error := why_unsupported(versions) or why_release_unsupported(release_in(hits)):
        raise error
    if is_miss:
        return _suggested(hits, root, versions)
    if is_triton:
        return BuildRequest(OpChoice.of(TRITON_HELPER), combine((0,), _buildable(_archs(hits, root), versions)), "cuda")
    ops = _failed_ops(hits, reported) or set(values(hits, "op", "op-loaded"))
    archs = _buildable(_archs(hits, root), versions)
    return BuildRequest(OpChoice.of(*sorted(ops)), combine((0,), archs), versions.accelerator)


def is_foreign(hits: Mapping[str, Hit], reported: Sequence[Hit]) -> bool:
    """Return whether the failure is another project's. A log that shows no culprit is taken to be DeepSpeed's."""
    root = reported[0].rule
    if root.name == "no-kernel-image" and "foreign-kernel" in hits:
        return True
    if _failed_ops(hits, reported) or "installing-deepspeed" in hits:
        return False
    if root.foreign_fix:
        return not hits.keys() & {"deepspeed-named", "op-loaded"}
    return "any-build-failed" in hits or ("any-build-began" in hits and "deepspeed-loader-code" not in hits)


def _failed_ops(hits: Mapping[str, Hit], reported: Sequence[Hit]) -> set[str]:
    ops = {op for hit in reported for op in hit.values("op")}
    ops.update(values(hits, "op", "step-failed", "adam-kernel-failed", "op-code", "inference-code"))
    return ops or unfinished_loads(hits)


def unfinished_loads(hits: Mapping[str, Hit]) -> set[str]:
    return set(values(hits, "op", "op-building", "op-loading")).difference(values(hits, "op", "op-loaded"))


def _suggested(hits: Mapping[str, Hit], miss: Hit, versions: Versions) -> BuildRequest:
    """Return the build that a miss asked for. The hook knew its node better than the rest of the log can show."""
    levels = ",".join(values(hits, "cpu", "suggested-cpu"))
    archs = _buildable(values(hits, "arch", "suggested-arch"), versions)
    return BuildRequest(
        OpChoice.of(*sorted(miss.values("op"))),
        combine(parse_levels(levels) if levels else (0,), archs, mixed="suggested-mixed" in hits),
        accelerator=versions.accelerator,
        toolchain="managed" if "suggested-managed" in hits else "auto",
    )


def _archs(hits: Mapping[str, Hit], root: Hit) -> list[str]:
    gpus = values(hits, "arch", "gpu")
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
