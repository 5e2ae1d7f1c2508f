"""Whose code failed. A job that imports DeepSpeed may fail in any other project, with the very same message."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from .installs import is_installing_deepspeed, package_in
from .scan import Hit, values

TRITON_RULES = ("triton-toolchain", "triton-libcuda", "triton-build-failed")


class Culprit(Enum):
    DEEPSPEED = auto()
    EXTENSION = auto()  # It is another project's call of `cpp_extension.load`.
    TRITON = auto()  # It is one of Triton's C modules.
    TORCH_COMPILE = auto()
    PACKAGE = auto()  # Another package could not be installed, or its binary does not fit torch.
    FLASHINFER = auto()
    OTHER = auto()
    UNKNOWN = auto()


_SHOWN_BY_RULE = {
    **dict.fromkeys(TRITON_RULES, Culprit.TRITON),
    "asks-for-nvcc": Culprit.EXTENSION,
    "dsprebuild-extension-miss": Culprit.EXTENSION,
    "dsprebuild-miss": Culprit.DEEPSPEED,
    "megatron-make": Culprit.OTHER,
    "package-for-other-torch": Culprit.PACKAGE,
    "torch-compile-no-compiler": Culprit.TORCH_COMPILE,
}


def culprit_of(hits: Mapping[str, Hit], reported: Sequence[Hit]) -> Culprit:
    """Return whose code the root cause, `reported[0]`, is in. The surest signs are tried first."""
    root = reported[0].rule
    if root.name in _SHOWN_BY_RULE:
        return _SHOWN_BY_RULE[root.name]
    if root.is_crash:
        is_an_ops = "foreign-kernel" not in hits and (ops_in_use(hits) or failed_ops(hits, reported))
        return Culprit.DEEPSPEED if is_an_ops else Culprit.OTHER
    if _named_ops(hits, reported):
        return Culprit.DEEPSPEED
    if "install-failed" in hits and (package_in(hits) or not is_installing_deepspeed(hits)):
        return Culprit.PACKAGE
    if "flashinfer-code" in hits:
        return Culprit.FLASHINFER
    if "extension-failed" in hits:
        return Culprit.EXTENSION
    if "deepspeed-loader-code" in hits or is_installing_deepspeed(hits):
        return Culprit.DEEPSPEED
    if "inductor-code" in hits:
        return Culprit.TORCH_COMPILE
    return Culprit.DEEPSPEED if failed_ops(hits, reported) else _likeliest(hits)


def _likeliest(hits: Mapping[str, Hit]) -> Culprit:
    """Return the culprit of a log that shows no failed op, and no frame of DeepSpeed's loader."""
    if "setup-code" in hits:
        return Culprit.PACKAGE
    if "jit-extension" in hits or "extension-file" in hits:
        return Culprit.EXTENSION
    if "jit-load" in hits or "compiled-in" in hits:
        return Culprit.DEEPSPEED
    if "any-frame" in hits or "any-step-failed" in hits:
        return Culprit.OTHER
    return Culprit.DEEPSPEED if "deepspeed-named" in hits else Culprit.UNKNOWN


def failed_ops(hits: Mapping[str, Hit], reported: Sequence[Hit]) -> set[str]:
    ops = _named_ops(hits, reported).union(values(hits, "op", "op-code", "inference-code"))
    return ops or unfinished_loads(hits)


def _named_ops(hits: Mapping[str, Hit], reported: Sequence[Hit]) -> set[str]:
    ops = {op for hit in reported for op in hit.values("op")}
    return ops.union(values(hits, "op", "step-failed", "adam-kernel-failed"))


def unfinished_loads(hits: Mapping[str, Hit]) -> set[str]:
    return set(values(hits, "op", "op-building", "op-loading")).difference(values(hits, "op", "op-loaded"))


def ops_in_use(hits: Mapping[str, Hit]) -> set[str]:
    return set(values(hits, "op", "op-loaded", "cpu-adam-made", "fused-adam-made"))
