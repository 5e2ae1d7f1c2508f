"""What is particular to the well-known packages. Any other package gets the defaults."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...accelerators.arch import Arch


class Known(NamedTuple):
    variables: Mapping[str, str] = {}  # Its setup.py gets these, unless the user gives other values.
    gigabytes: int = 3  # the memory that one of its files may take to compile
    oldest_gpu: Arch = Arch(0, 0)  # It refuses older ones when it runs.
    avoided: tuple[Arch, ...] = ()  # It lists these, but their code is wrong, and another listed arch runs there.
    address: str = ""  # where its source is, if its name on the index belongs to another project

    def supported(self, gpus: Iterable[Arch]) -> list[Arch]:
        return [gpu for gpu in gpus if gpu >= self.oldest_gpu]


# Without FORCE_BUILD, each of these would download a wheel instead of compiling.
KNOWN = {
    "apex": Known({"APEX_CPP_EXT": "1", "APEX_CUDA_EXT": "1"}, address="git+https://github.com/NVIDIA/apex"),
    "causal-conv1d": Known({"CAUSAL_CONV1D_FORCE_BUILD": "TRUE"}, avoided=(Arch(10, 3),)),
    "flash-attn": Known({"FLASH_ATTENTION_FORCE_BUILD": "TRUE"}, gigabytes=5, oldest_gpu=Arch(8, 0)),
    "mamba-ssm": Known({"MAMBA_FORCE_BUILD": "TRUE"}),
    "nv-grouped-gemm": Known({"GROUPED_GEMM_FORCE_BUILD": "TRUE"}),
    "transformer-engine-torch": Known({"NVTE_PYTORCH_FORCE_BUILD": "TRUE"}),
}

# A folder's name is not known until its setup.py has run, so every setup.py gets all of these.
DEFAULT_VARIABLES = {name: value for package in KNOWN.values() for name, value in package.variables.items()}


def known(name: str) -> Known:
    return KNOWN.get(name, Known())
