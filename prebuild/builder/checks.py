"""An op is checked by importing it in a clean process of its environment and, where possible, by running it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..backports import zip_strict
from ..machines import HOST
from ..messages import say
from ..model.cpu import runs_on
from ..model.manifest import BROKEN_CHECK, EMULATED, Artifact, Manifest
from ..model.selection import Obstacle, OpRequest, select
from ..node.facts import Description, Node
from ..node.scripts import run_script
from ..providers.catalog import provider_of

if TYPE_CHECKING:
    from .toolchain.conda import Conda

CHECK_SCRIPT = Path(__file__).parent / "scripts/check.py"
# A program needs these to start, to find its packages and to see its GPUs. None leads to a toolchain.
_KEPT_VARIABLES = (
    "HOME",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONPLATLIBDIR",
    "PYTHONUSERBASE",
    "PYTHONNOUSERSITE",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
)


class BuiltOp(NamedTuple):
    manifest: Manifest
    folder: Path
    loads_first: Sequence[Path] = ()  # the binaries of its prerequisites
    spare_libraries: Sequence[Path] = ()  # substitutes for needed libraries that this host lacks


class Verdict(NamedTuple):
    passed: tuple[str, ...]
    error: str  # empty if nothing failed


def variables_for_checks() -> dict[str, str]:
    return {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}


def check(node: Node, all_built: Sequence[BuiltOp], conda: Conda | None = None) -> list[Verdict]:
    """Ops for another type of machine are checked under an emulator, if there is one and `conda` can equip it."""
    binaries = [each for each in all_built if provider_of(node.environment, each.manifest.identity.op).has_binaries]
    verdicts = iter(_check_binaries(node, binaries, conda) if binaries else ())
    return [next(verdicts) if each in binaries else Verdict((), "") for each in all_built]


def _check_binaries(node: Node, all_built: Sequence[BuiltOp], conda: Conda | None) -> list[Verdict]:
    variables = variables_for_checks()
    python, emulator = node.environment.python, None
    if node.environment.machine != HOST:
        from .toolchain.managed import find_emulator  # A node that checks its own ops lacks the `build` extra.

        if not (emulator := conda and find_emulator(node.environment, conda)):
            return [Verdict((), "")] * len(all_built)
        python, variables = emulator.python, emulator.variables
        node = Node(node.environment, described=Description((), emulator.cpu_level))
    request = [_describe(node, built) for built in all_built]
    answers = run_script(python, CHECK_SCRIPT, request, {**variables, "PATH": ""}, emulator.command if emulator else ())
    verdicts = []
    for built, answer in zip_strict(all_built, answers):
        # Even an import can execute instructions that this host lacks. That says nothing about the op.
        is_too_new = not runs_on(built.manifest.requirements.cpu_level or node.cpu_level, node.cpu_level)
        excused = is_too_new and "SIGILL" in answer["error"]
        passed = [*answer["passed"], *([EMULATED] if emulator else [])]
        if answer["broken"]:
            passed.append(BROKEN_CHECK)
            op = built.manifest.identity.op
            say(f"Warning: the reference check could not call {op}, so its results are unchecked. {answer['broken']}")
        verdicts.append(Verdict(tuple(passed), "" if excused else answer["error"]))
    return verdicts


def _describe(node: Node, built: BuiltOp) -> dict[str, object]:
    manifest = built.manifest
    identity, needs = manifest.identity, manifest.requirements
    rejections = select(OpRequest(identity.op, identity.accelerator), node, [Artifact.of(manifest)]).rejections
    is_foreign = any(rejection.obstacle in (Obstacle.GPU, Obstacle.CPU) for rejection in rejections)
    reference, libraries = provider_of(node.environment, identity.op).reference_check(identity), []
    for soname in needs.libraries:
        spares = (file for file in built.spare_libraries if file.name.partition(".")[0] == soname.partition(".")[0])
        if library := node.libraries.find(soname) or next(spares, None):
            libraries.append(str(library))
    return {
        "op": identity.op,
        "file": str(built.folder / manifest.main_file),
        "libraries": libraries,
        "loads_first": [str(binary) for binary in built.loads_first],
        "run": not is_foreign,
        "needs_gpu": bool(needs.gpu_code) or any(name.startswith("libcudart") for name in needs.libraries),
        "reference": str(reference.script),
        **reference.options,
    }
