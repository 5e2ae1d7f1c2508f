"""An extension is a call on one node. It has a name, and tells which builds of that name are what torch would make."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ...accelerators.cuda.archs import AskedArchs, parse_archs
from ...model.document import fingerprint
from ...model.providers import PROVIDERS
from ...model.selection import Facts, Obstacle
from ...model.toolchain import SEARCH_VARIABLES
from ...versions import parse_version
from ..loading import Unservable
from .call import VISIBLE, Call
from .places import ARCH, ASKS, DEVELOPMENT, HEADERS, Places

if TYPE_CHECKING:
    from ...model.manifest import Manifest
    from ...model.recipe import Observation

_SCHEME = 2  # Whatever changes the meaning of a name or of the inputs raises this, so that no older build fits.


class Extension:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.places = Places(call)
        named = ";".join(arch for arch in call.archs if arch != VISIBLE)
        self.archs = AskedArchs(parse_archs(named) if named else (), VISIBLE in call.archs)
        self.folder = call.folder
        self.variables = call.variables
        self.digest = self._digest()
        self._key = fingerprint([self.digest, self.places.folders, call.archs])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extension) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def op(self) -> str:
        label = re.sub(r"[^a-z0-9]+", "_", self.call.name.lower())[:32].strip("_")
        return f"{PROVIDERS['extension'].op_prefix}{label}_{self.digest[:20]}"

    @property
    def builder(self) -> str:
        return f"{self.call.kind} {self.call.name} {self.digest}"

    def misfits(self, manifest: Manifest, node: Facts) -> Iterator[tuple[Obstacle, str]]:
        inputs = manifest.identity.inputs
        for difference in self.differences(inputs):
            yield Obstacle.INPUTS, difference
        needs, cuda = manifest.requirements, parse_version(node.stack(manifest.identity.stack.provider).cuda)
        for gpu in node.gpus if needs.gpu_code else ():
            code, wanted = needs.code_for(gpu), self.archs.code_for(gpu, cuda)
            is_exact = ARCH in inputs.get(ASKS, "") or wanted.suffix
            if code and (code.arch.suffix != wanted.suffix or (is_exact and code.arch.gpu != wanted.gpu)):
                yield Obstacle.GPU, f"its code for arch {gpu} is that of {code.arch}, and torch's is {wanted.cubin}"

    def differences(self, inputs: Mapping[str, str]) -> Iterator[str]:
        """Without a system's header, torch gives no answer at all, unless it can compile and the code does without."""
        could_differ = HEADERS in inputs.get(ASKS, "") and self._has_compilers()
        return self.places.differences(inputs, may_lack=() if could_differ else DEVELOPMENT)

    def inputs_of(self, observation: Observation) -> dict[str, str]:
        from .inputs import inputs_of  # Only a build needs it.

        return inputs_of(self.call, observation)

    def _has_compilers(self) -> bool:
        has_nvcc = any(os.path.isfile(f"{folder}/../bin/nvcc") for folder in self.call.cuda_headers)
        compiler = (os.environ.get("CXX", "").split() or ["c++"])[-1]
        return bool(shutil.which(compiler)) and (has_nvcc or not self.call.has_kernels)

    def _digest(self) -> str:
        """The name covers the call and its sources. What those include is in each build's inputs."""
        call, places = self.call, self.places
        sources = {} if call.inline else {path: places.digest(path) for path in call.sources}
        for path in (path for path, digest in sources.items() if not digest):
            raise Unservable(f"{path} cannot be read")
        paths = (list(sources), call.include_folders, call.cxx_flags, call.nvcc_flags, call.link_flags)
        return fingerprint(
            [
                [_SCHEME, call.name, call.kind, call.with_cuda, call.inline, list(sources.values())],
                [list(map(places.spelled, words)) for words in paths],
                {name: value for name, value in call.variables.items() if name not in SEARCH_VARIABLES},
                sorted({str(arch.cubin) for arch in self.archs.named if arch.suffix}),
            ],
            64,
        )
