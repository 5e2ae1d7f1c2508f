"""The places where DeepSpeed's own source computes wrongly, and how the builder mends each in its copy.

A build's checks name its mends, so a manifest alone tells whether the build lacks one. Those names are stored, and
must not change. No edit adds a line, so line numbers in messages stay those of the installed files.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ..lazy import NamedTuple
from ..versions import parse_version
from .manifest import EDITED, MENDED, Identity, Manifest

_FREE = "free of: "  # a check for a defect that the version allows and the source does not have


class Edit(NamedTuple):
    file: str  # below ops/csrc
    pattern: str  # It matches only in a file that has the defect.
    replacement: str

    @property
    def path(self) -> str:
        return f"ops/csrc/{self.file}"


class Defect(NamedTuple):
    name: str
    before: str  # the first release that is not known to have it
    edits: tuple[Edit, ...]
    since: str = ""  # the first release that has it, if the file is older
    machine: str = ""  # the only one that compiles the code
    is_ordinary: bool = False  # It spoils ordinary input, so a build that lacks the mend is never loaded.

    def concerns(self, files: Collection[str], machine: str) -> bool:
        return self.edits[0].path in files and self.machine in ("", machine)

    def is_in_release(self, version: str) -> bool:
        release = parse_version(version)
        return bool(release) and parse_version(self.since) <= release < parse_version(self.before)

    def may_be_in(self, version: str) -> bool:
        """A checkout has no version, or that of the release that it leads up to."""
        return self.is_in_release(version) or not parse_version(version) or version.startswith(f"{self.before}+")

    def is_in(self, sources: Mapping[str, bytes]) -> bool:
        return all(re.search(edit.pattern.encode(), sources.get(edit.path, b"")) for edit in self.edits)

    def is_plainly_mended(self, root: Path) -> bool:
        files = [(root / edit.path, edit.replacement.encode()) for edit in self.edits]
        return all(file.is_file() and text in file.read_bytes() for file, text in files)


def _lost_steps(file: str, before: str) -> Defect:
    """A non-contiguous tensor is stepped in a copy that is thrown away. The mend writes the copy back on return."""
    pattern = r"auto (?!grads)(\w+)_c = \1\.contiguous\(\);(?![\s\S]*\.is_same\(\1_c\))"
    replacement = (
        r"\g<0> struct \1_writer { at::Tensor &to, &from;"
        r" ~\1_writer() noexcept(false) { if (!to.is_same(from)) to.copy_(from); } } \1_back{\1, \1_c};"
    )
    return Defect("non-contiguous tensors", before, (Edit(file, pattern, replacement),))


def _lost_reflow_steps(file: str) -> Defect:
    """The same, but another thread may step the tensor meanwhile, so the mend refuses it."""
    pattern = r"auto \w+_c = (?!grads|src)(\w+)\.contiguous\(\);(?![\s\S]*\.is_same\()"
    replacement = r'TORCH_CHECK(\1.is_contiguous(), "\1 must be contiguous"); \g<0>'
    return Defect("non-contiguous tensors are refused", "0.20.5", (Edit(file, pattern, replacement),))


def _narrow_kernel(folder: str, before: str) -> Defect:
    """A kernel with 32-bit indexes skips or overruns a larger tensor. The mend refuses it."""
    pattern = r'(_kernel\(int chunk_size[\s\S]*"Size mismatch"\);)'
    check = 'TORCH_CHECK(tensor_lists[l][t].numel() < (1LL << 31), "A tensor must have fewer than 2^31 elements.");'
    return Defect(
        "2^31 elements are refused", before, (Edit(f"{folder}/multi_tensor_apply.cuh", pattern, rf"\1 {check}"),)
    )


DEFECTS = (
    # The vector code takes an update's sign with the mask -1.0, which also lets bits of the exponent through.
    Defect(
        "Lion's step size",
        "0.19.8",
        (Edit("includes/cpu_lion.h", r"neg1 = -1\.0f;", "neg1 = -0.0f;"),),
        machine="x86_64",
        is_ordinary=True,
    ),
    # The decay enters the sum of squares, but not the step, whose numerator is called `momentum`.
    Defect(
        "weight decay",
        "0.19.8",
        (
            Edit("adagrad/cpu_adagrad.cpp", r"(variance \+= grad \* grad;\s+grad = sqrt)", r"momentum = grad; \1"),
            Edit(
                "includes/cpu_adagrad.h",
                r"(simd_fma<span>\(variance_4, grad_4, grad_4, variance_4\);[^}]*momentum_4, grad_4\);)",
                r"for (int part = 0; part < span; part++) momentum_4[part] = grad_4[part]; \1",
            ),
        ),
        is_ordinary=True,
    ),
    # The cpu accelerator's fused_adam has one optimizer, for AdamW. The mend has one for each mode.
    Defect(
        "adam_w_mode",
        "0.19.6",
        (
            Edit(
                "cpu/adam/fused_adam.cpp",
                r"create_adam_optimizer\(0\);([\s\S]*ds_adam_step\()0,",
                r"for (int id : {0, 1}) create_adam_optimizer(id, 1e-3, 0.9, 0.999, 1e-8, 0, id == 1);\1mode != 0,",
            ),
        ),
        is_ordinary=True,
    ),
    _lost_steps("adam/cpu_adam.cpp", "0.10.1"),
    _lost_steps("adam/cpu_adam_impl.cpp", "0.20.2"),
    _lost_steps("adagrad/cpu_adagrad.cpp", "0.20.2"),
    _lost_steps("lion/cpu_lion_impl.cpp", "0.20.2"),
    _lost_reflow_steps("adam/reflow_cpu_adam_impl.cpp"),
    _lost_reflow_steps("lion/reflow_cpu_lion_impl.cpp"),
    _narrow_kernel("adam", "0.14.2"),
    _narrow_kernel("lion", "0.20.5"),
    # The kernel has 64-bit indexes, but the sizes that it is given are cut to 32 bits.
    Defect(
        "2^31 elements",
        "0.18.1",
        (Edit("adam/multi_tensor_apply.cuh", r"\bint( sizes\[[\s\S]*_kernel\(int64_t chunk_size)", r"int64_t\1"),),
        since="0.14.2",
    ),
    # No request's result is read. The mend ends the process on an error or a short write, as the asserts beside it
    # would. A read may stop at the file's end. The size goes along in `data`, since requests are reused while pending.
    Defect(
        "failed I/O stops the job",
        "0.20.2",
        (
            Edit(
                "aio/common/deepspeed_aio_common.cpp",
                r"const auto submit_ret = io_submit\(",
                r"for (iocb* each : aio_ctxt->_iocbs)"
                r" each->data = (void*)(each->aio_lio_opcode == IO_CMD_PWRITE ? each->u.c.nbytes : 0); \g<0>",
            ),
            Edit(
                "aio/common/deepspeed_aio_common.cpp",
                r"(assert\(n_completes >= min_completes\);)(\s+return n_completes;)",
                r"\1 for (long i = 0; i < n_completes; i++) { const long result = aio_ctxt->_io_events[i].res;"
                r" if (result < (long)aio_ctxt->_io_events[i].data) {"
                r' std::cerr << "async_io: a read or write failed: "'
                r' << (result < 0 ? strerror(-result) : "the write was cut short. Is the disk full?") << std::endl;'
                r" abort(); } }\2",
            ),
        ),
    ),
    # The conversion to bf16 takes its mask of NaNs from two of the four lanes.
    Defect(
        "NaN in bf16",
        "0.20.4",
        (Edit("cpu/comm/arm64/shm.h", r"vreinterpret_u16_u32\(vget_low_u32\(isnan\)\)", "vmovn_u32(isnan)"),),
        machine="aarch64",
    ),
)
_FILES = {edit.path for defect in DEFECTS for edit in defect.edits}


def mended(sources: Mapping[str, bytes], machine: str) -> dict[str, bytes]:
    """Return the new content of each file that has a defect."""
    changed: dict[str, bytes] = {}
    for defect in DEFECTS:
        if defect.concerns(sources, machine) and defect.is_in(sources):
            for edit in defect.edits:
                text = changed.get(edit.path, sources[edit.path])
                changed[edit.path] = re.sub(edit.pattern.encode(), edit.replacement.encode(), text)
    return changed


def checks_for(identity: Identity, version: str, mends: Iterable[Defect], root: Path) -> list[str]:
    """Return what the manifest of a new build says about defects. `root` holds the installed sources."""
    labels = {defect.name: MENDED for defect in mends}
    for defect in _suspected(identity, version):
        is_in_doubt = defect.is_in_release(version) and not defect.is_plainly_mended(root)
        labels.setdefault(defect.name, EDITED if is_in_doubt else _FREE)
    return [label + name for name, label in labels.items()]


def lacking_mends(manifest: Manifest) -> list[Defect]:
    """Return the defects that an earlier release of ours has left in a build."""
    checks = manifest.provenance.checks
    suspected = _suspected(manifest.identity, manifest.provenance.version)
    return [
        defect for defect in suspected if all(label + defect.name not in checks for label in (MENDED, EDITED, _FREE))
    ]


def _suspected(identity: Identity, version: str) -> list[Defect]:
    if _FILES.isdisjoint(identity.inputs):
        return []
    machine = identity.stack.machine
    return [defect for defect in DEFECTS if defect.concerns(identity.inputs, machine) and defect.may_be_in(version)]


def why_wrong(manifest: Manifest) -> str | None:
    """Return why no node may load a build of an earlier release, or None. It is still listed, verified and copied."""
    identity = manifest.identity
    if identity.stack.provider == "extension" and not identity.inputs:
        return "dsprebuild 0.2.0 recorded it, and may have compiled it otherwise than torch does"
    if spoiling := [defect.name for defect in lacking_mends(manifest) if defect.is_ordinary]:
        return f"an earlier dsprebuild built it with a defect of DeepSpeed's that gives wrong steps ({spoiling[0]})"
    return None


def verdict_on(manifest: Manifest) -> str:
    """Return what a build has passed, and what is known against it."""
    notes = [f"lacks a mend: {defect.name}" for defect in lacking_mends(manifest)]
    return "; ".join([manifest.provenance.proof, *notes, *(["never loaded"] if why_wrong(manifest) else [])])
