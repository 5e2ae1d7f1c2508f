"""Under `dsprebuild build --record`, a job asks the builder for each op before it loads that op.

The builder listens on a socket in a folder of its own, which a variable names. A question and its answer are one
line of JSON each. `python -m dsprebuild.providers.recording QUESTION` asks one question, in place of a whole job.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import BuildError
from ..lazy import NamedTuple
from ..model.document import Document, fingerprint
from .loading import RECORDER

_PYTHON = "python"  # a link in a collecting folder
_WORD_LENGTH = 100_000  # Linux limits one argument to 128 KiB.


class Question(NamedTuple):
    python: str
    op: str
    accelerator: str
    call: Document | None = None  # what the provider needs to build an op that it cannot list
    # These describe the job's own node, once nothing that was built fits it.
    cpu_level: int = 0
    archs: Sequence[str] = ()

    def command(self) -> tuple[str, ...]:
        """Return a command that asks just this, for `--record`."""
        text = json.dumps(self._asdict())
        words = (text[start : start + _WORD_LENGTH] for start in range(0, len(text), _WORD_LENGTH))
        return (self.python, "-m", f"{__package__}.recording", *words)


def collecting_folder(provider: str) -> Path | None:
    """Return where a recorded job leaves what it makes for itself. The builder publishes that when the job ends."""
    if not os.path.exists(address := os.environ.get(RECORDER, "")):
        return None
    folder = Path(address).with_name(f"{provider}-{fingerprint(sys.executable)}")
    folder.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (folder / _PYTHON).symlink_to(sys.executable)
    return folder


def collecting_folders(address: str) -> Iterator[tuple[str, str, Path]]:
    """Yield each of those folders beside a builder's socket, after the Python and the provider that filled it."""
    for link in sorted(Path(address).parent.glob(f"*/{_PYTHON}")):
        yield os.readlink(link), link.parent.name.partition("-")[0], link.parent


def ask(question: Question) -> None:
    """Return once the op is published. This waits as long as the build takes, and ends if the builder does."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw", encoding="ascii") as stream:
            connection.settimeout(None)
            connection.connect(os.environ[RECORDER])
            print(json.dumps(question._asdict()), file=stream, flush=True)
            answer = json.loads(stream.readline())
    except (OSError, ValueError):
        raise BuildError(
            f"The `dsprebuild build --record` that started this job does not answer, so {question.op} was not built.",
            fix="The job must run on the same host as that command, and end before it.",
        ) from None
    if answer["cause"]:
        raise BuildError(answer["cause"], fix=answer["fix"])


if __name__ == "__main__":
    try:
        ask(Question(**json.loads("".join(sys.argv[1:]))))
    except BuildError:
        sys.exit(1)  # The builder reports it.
