"""How people write NVIDIA's archs, and which CUDA builds them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...backports import removesuffix
from ...errors import UsageError
from ...lazy import NamedTuple
from ...text import split_list
from ...versions import Version, dotted
from ..arch import Arch, best_code, each_once

# The first CUDA release that builds each arch, and the first that no longer does.
_CUDA_RANGE: dict[str, tuple[Version, Version | None]] = {
    **dict.fromkeys(["3.5", "3.7"], ((11, 0), (12, 0))),
    **dict.fromkeys(["5.0", "5.2", "5.3", "6.0", "6.1", "6.2", "7.0", "7.2"], ((11, 0), (13, 0))),
    **dict.fromkeys(["7.5", "8.0"], ((11, 0), None)),
    "8.6": ((11, 1), None),
    "8.7": ((11, 4), None),
    "8.8": ((13, 0), None),
    **dict.fromkeys(["8.9", "9.0"], ((11, 8), None)),
    "9.0a": ((12, 0), None),
    **dict.fromkeys(["10.0", "10.0a", "12.0", "12.0a"], ((12, 8), None)),
    **dict.fromkeys(["10.1", "10.1a"], ((12, 8), (13, 0))),
    "10.1f": ((12, 9), (13, 0)),
    **dict.fromkeys(["10.0f", "10.3", "10.3a", "10.3f", "12.0f", "12.1", "12.1a", "12.1f"], ((12, 9), None)),
    **dict.fromkeys(["11.0", "11.0a", "11.0f"], ((13, 0), None)),
}

# A name that two generations share, such as RTX 6000, is listed only with the word that tells them apart.
_PRODUCTS = {
    "3.7": "k80",
    "5.2": "m40, m60",
    "6.0": "p100, quadro gp100",
    "6.1": "p4, p40, gtx 1070, gtx 1080, titan xp, quadro p4000, quadro p5000, quadro p6000",
    "7.0": "v100, v100s, titan v, quadro gv100",
    "7.2": "xavier",
    "7.5": "t4, t4g, gtx 1650, gtx 1660, rtx2060, rtx2070, rtx2080, rtx2080ti, titan rtx, "
    "quadro rtx4000, quadro rtx5000, quadro rtx6000, quadro rtx8000",
    "8.0": "a30, a100, a800",
    "8.6": "a2, a10, a10g, a16, a40, a4000, a5000, a6000, rtx3050, rtx3060, rtx3070, rtx3080, rtx3090, "
    "rtx a400, rtx a1000, rtx a2000, rtx a4000, rtx a4500, rtx a5000, rtx a5500, rtx a6000",
    "8.7": "orin",
    "8.9": "l2, l4, l20, l40, l40s, rtx4050, rtx4060, rtx4070, rtx4080, rtx4090, "
    "rtx2000 ada, rtx4000 ada, rtx4000 sff ada, rtx4500 ada, rtx5000 ada, rtx5880 ada, rtx6000 ada",
    "9.0": "h20, h100, h200, h800, gh200",
    "10.0": "b100, b200, gb200",
    "10.3": "b300, gb300",
    "11.0": "thor",
    "12.0": "rtx5050, rtx5060, rtx5070, rtx5080, rtx5090, rtx pro 4000, rtx pro 4500, rtx pro 5000, rtx pro 6000, "
    "rtx pro 4000 blackwell, rtx pro 4500 blackwell, rtx pro 5000 blackwell, rtx pro 6000 blackwell",
    "12.1": "gb10",
}
# These names mean what they do to torch in TORCH_CUDA_ARCH_LIST.
_GENERATIONS = {
    "kepler": "3.5+ptx",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+ptx",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+ptx",
    "volta": "7.0+ptx",
    "volta+tegra": "7.2",
    "turing": "7.5+ptx",
    "ampere": "8.0 8.6+ptx",
    "ampere+tegra": "8.7",
    "ada": "8.9+ptx",
    "hopper": "9.0+ptx",
    "blackwell": "10.0 10.3 12.0 12.1+ptx",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+ptx",
}
_ARCHS_BY_NAME = {**_GENERATIONS, **{name: arch for arch, names in _PRODUCTS.items() for name in names.split(", ")}}
# The words that follow a product's name and never change its arch: its memory, form factor, edition or MIG slice.
_DETAIL = (
    r"[0-9]+gb?|hbm[0-9]e?|pcie|sxm[0-9]?|nvl|ac|ti|super|d|laptop|gpu|max-q|server|workstation|edition|generation"
    r"|mig|[0-9]g\.[0-9]+gb"
)
_MOST_WORDS_IN_A_NAME = 10


def parse_archs(text: str) -> tuple[Arch, ...]:
    """Read a list such as `7.0;sm_75, NVIDIA H100 NVL 9.0a 12.0+PTX`. The result is sorted, each arch once."""
    text = re.sub(r"(?i)(?<!\+)\b(nvidia|geforce|tesla)\b|(?<=rtx) +(?=\d{4})|\s+(?=\+)|(?<=\+)\s+", "", text)
    archs = {arch for part in re.split("[,;\n]", text) for entry in _entries(part) for arch in _parse_entry(entry)}
    if not archs:
        raise UsageError("The list of GPU archs is empty.", fix="Name some, as in --arch '7.0;7.5;8.0'.")
    return each_once(archs)


def _entries(text: str) -> Iterator[str]:
    """Spaces separate entries, except inside the longest run of words that names one product."""
    words = split_list(text)
    while words:
        lengths = range(min(len(words), _MOST_WORDS_IN_A_NAME), 1, -1)
        length = next((length for length in lengths if _archs_of_product(" ".join(words[:length]))), 1)
        yield " ".join(words[:length])
        del words[:length]


def _archs_of_product(entry: str) -> str | None:
    words = removesuffix(entry.lower(), "+ptx").split(" ")
    while len(words) > 1 and re.fullmatch(_DETAIL, words[-1]):
        words.pop()
    words[-1] = words[-1].partition("-")[0]  # nvidia-smi says A100-SXM4-80GB.
    return _ARCHS_BY_NAME.get(" ".join(words))


def _parse_entry(entry: str) -> list[Arch]:
    name = removesuffix(entry.lower(), "+ptx")
    archs = []
    for spelling in (_archs_of_product(entry) or name).split():
        found = re.fullmatch(r"(?:sm_?|compute_)?([1-9][0-9]?)\.?([0-9])([af]?)(\+ptx)?", spelling)
        if not found or int(found[1]) < 3:
            raise UsageError(
                f"{entry[:40]!r} is not a GPU arch.",
                fix="Write a compute capability (8.0, sm_80, 9.0a, 12.0+PTX) "
                "or a GPU's name (A100); `nvidia-smi --query-gpu=compute_cap --format=csv` shows a node's.",
            )
        archs.append(Arch(int(found[1]), int(found[2]), found[3], bool(found[4]) or name != entry.lower()))
    return archs


def buildable_for(cuda: Version, gpu: Arch) -> Arch | None:
    """Return the newest arch that this CUDA builds and that runs on `gpu`, such as 8.6 for 8.9 under CUDA 11.7."""
    archs = (Arch(gpu.major, minor) for minor in range(gpu.minor, -1, -1))
    return next((arch for arch in archs if arch.cubin_runs_on(gpu) and not why_cuda_cannot_build(cuda, arch)), None)


def why_cuda_cannot_build(cuda: Version, arch: Arch) -> str | None:
    name = str(arch.cubin)
    if name not in _CUDA_RANGE:
        # A GPU newer than this table is for a CUDA newer than this table to judge.
        if arch.major >= 10 and cuda > (13, 2):
            return None
        return f"CUDA {dotted(cuda)} knows no GPU arch {name}"
    first, dropped = _CUDA_RANGE[name]
    if cuda < first:
        return f"CUDA {dotted(cuda)} cannot build arch {name}, which needs CUDA {dotted(first)} or newer"
    if dropped and cuda >= dropped:
        return f"CUDA {dotted(cuda)} cannot build arch {name}, which needs CUDA {dropped[0] - 1}.x or older"
    return None


class AskedArchs(NamedTuple):
    """The GPU code that a job asks its own compile for."""

    named: tuple[Arch, ...] = ()
    has_visible: bool = True  # It also asks for the archs of the GPUs that it sees.

    def code_for(self, gpu: Arch, cuda: Version) -> Arch:
        """Return the arch whose code the job's build would run on a GPU or, if it would have none, the GPU's own."""
        own = (buildable_for(cuda, gpu.gpu) or gpu.gpu)._replace(ptx=gpu.ptx)
        archs = [arch for arch in self.named if not why_cuda_cannot_build(cuda, arch)]
        archs += [own] if self.has_visible else []
        code = best_code(archs, [arch for arch in archs if arch.ptx], gpu.gpu)
        return code.arch if code else own
