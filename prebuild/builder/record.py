"""`build --record` runs a command, and builds each op that its processes ask for. They wait meanwhile.

What the processes make for themselves is published when the command has ended.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from ..accelerators import has_gpus
from ..accelerators.arch import Arch
from ..accelerators.cuda.archs import parse_archs
from ..cache.publisher import Publisher
from ..cache.reader import Cache
from ..errors import BuildError, DsprebuildError, UsageError
from ..messages import say
from ..model.ops import OpChoice
from ..model.recipe import Recorded
from ..model.request import BuildRequest, Target, targets_to_build
from ..model.toolchain import SEARCH_VARIABLES
from ..node.environment import Environment
from ..node.finding import find_environment
from ..providers.catalog import provider_of
from ..providers.loading import RECORDER
from ..providers.recording import Question
from ..settings import Settings, variable_name
from ..versions import parse_version
from .build import Builder
from .collected import publish_collected
from .plan import Failure, Outcome
from .targets import choose_targets, default_levels
from .workshop import keys_of_builder

_POLL_SECONDS = 0.1
_QUESTION_SECONDS = 60


class Hardware(NamedTuple):
    """This is the hardware as the flags give it. What they leave out is empty."""

    levels: tuple[int, ...] = ()
    archs: tuple[Arch, ...] = ()
    mixed: bool = False


class Recorder:
    def __init__(self, settings: Settings, hardware: Hardware, toolchain: str, jobs: int | None) -> None:
        self._settings, self._hardware, self._toolchain, self._jobs = settings, hardware, toolchain, jobs
        self._errors: dict[str, DsprebuildError | None] = {}  # Every rank asks the same, and one build answers all.
        self.outcome = Outcome()

    @property
    def was_asked(self) -> bool:
        return bool(self._errors or self.outcome.records or self.outcome.failures)

    def run(self, command: Sequence[str], output: IO[str] | None = None) -> int:
        """Return the command's exit status. Its standard output goes to `output`, if that is given."""
        keys_of_builder(self._settings)  # A long job must not end in finding that it cannot be published.
        Publisher(Cache.open(self._settings)).prepare()
        with _listening() as listener:
            variables = {name: value for name, value in os.environ.items() if name != variable_name("disable")}
            address = listener.getsockname()
            variables.update({RECORDER: address, variable_name("cache"): self._settings.cache})
            # What Inductor finds in its own cache never reaches Triton, and so would not be recorded.
            variables["TORCHINDUCTOR_CACHE_DIR"] = str(Path(address).with_name("inductor"))
            try:
                child = subprocess.Popen(command, env=variables, stdout=output)
            except OSError as error:
                raise UsageError(
                    f"Cannot run {command[0]}: {error.strerror}.",
                    fix="Give the command that starts your job, as in `--record -- python train.py`.",
                ) from None
            try:
                while child.poll() is None:
                    with suppress(socket.timeout):
                        self._answer(listener.accept()[0])
            finally:
                child.terminate()
                # Ctrl-C is a usual way to end a job after a few steps.
                self.outcome = self.outcome.merged(publish_collected(address, self._settings))
            return child.returncode

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(_QUESTION_SECONDS)
        with connection:
            with connection.makefile(encoding="ascii") as stream:
                line = stream.readline()
            if not line.endswith("\n"):
                return  # The process was killed as it asked.
            if line not in self._errors:
                self._errors[line] = self._attempt(Question(**json.loads(line)))
            error = self._errors[line]
            answer = {"cause": error and error.cause, "fix": error and error.fix}
            with suppress(OSError):  # The process may have been killed during the build, which is kept.
                connection.sendall(f"{json.dumps(answer)}\n".encode())

    def _attempt(self, question: Question) -> DsprebuildError | None:
        try:
            outcome = self._build(question)
        except DsprebuildError as error:
            say(f"{question.op} was not built. {error}")
            self.outcome.failures.append(Failure(question.op, "all targets", str(error)))
            return error
        self.outcome = self.outcome.merged(outcome)
        if outcome.succeeded:
            return None
        log = [f"The log is {outcome.log}."] if outcome.log else []
        return BuildError("\n".join([*map(str, outcome.problems), *log]))

    def _build(self, question: Question) -> Outcome:
        environment = find_environment(question.python)
        with tempfile.TemporaryDirectory(prefix="dsprebuild-") as folder:
            provider = provider_of(environment, question.op)
            recorded = Recorded(question.op, has_gpu_code=provider.has_gpu_code)
            if question.call is not None:
                provider, recorded = provider.record(question.call, Path(folder))
            if recorded.op != question.op:
                raise BuildError("Its files changed while the command was loading it.", fix="Run the command again.")
            targets = self._targets(environment, question, recorded)
            request = BuildRequest(OpChoice.of(question.op), targets, question.accelerator, self._toolchain)
            # A recorded op obeys the job's values of these or none, and never ours.
            with _hiding(SEARCH_VARIABLES if question.call is not None else ()):
                return Builder(environment, request, self._settings, jobs=self._jobs, recorded=provider).run()

    def _targets(self, environment: Environment, question: Question, recorded: Recorded) -> tuple[Target, ...]:
        levels, archs, mixed = self._hardware
        if question.cpu_level:
            say(f"Nothing that was built fits this host, so {question.op} is built for it too.")
            levels, mixed = (question.cpu_level,), True
            archs = parse_archs(";".join(question.archs)) if question.archs else archs
        levels = (recorded.cpu_level,) if recorded.cpu_level else levels or default_levels(environment)
        if not recorded.has_gpu_code or not has_gpus(question.accelerator):
            return targets_to_build(levels, (), mixed=False)
        targets = choose_targets(environment, question.accelerator, levels, archs or recorded.archs.named, mixed=mixed)
        if question.call is None:
            return targets
        cuda = parse_version(environment.cuda)

        def as_asked(gpus: Sequence[Arch]) -> tuple[Arch, ...]:
            """A GPU gets the code that the job asks for it, such as 9.0a on an H100, or 8.0 on an A10."""
            if not archs and recorded.archs.named:
                return tuple(gpus)
            return tuple(sorted({recorded.archs.code_for(gpu, cuda) for gpu in gpus}))

        return tuple(dict.fromkeys(target._replace(gpus=as_asked(target.gpus)) for target in targets))


@contextmanager
def _hiding(variables: Sequence[str]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in variables if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _listening() -> Iterator[socket.socket]:
    """Only this user can enter the folder, and so only this user's processes can have something built."""
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as folder, socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(f"{folder}/socket")
        except OSError as error:
            raise UsageError(
                f"Cannot listen in {folder}: {error.strerror or error}.",
                fix="Set TMPDIR to a local folder with a short path.",
            ) from None
        listener.listen(socket.SOMAXCONN)
        listener.settimeout(_POLL_SECONDS)
        yield listener
