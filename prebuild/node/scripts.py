"""This module runs a script in the training environment's Python, which needs nothing of ours installed.

The script reads a JSON request on standard input, and writes its answer to the file that its argument names.
"""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import BuildError

_TIME_LIMIT = 1800


def run_script(
    python: str, script: Path, request: object, variables: Mapping[str, str], emulator: Sequence[str] = ()
) -> Any:
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as scratch:
        answer = Path(scratch, "answer.json")
        command = [*emulator, python, str(script), str(answer)]
        given, variables = json.dumps(request).encode(), {**variables, "DSPREBUILD_DISABLE": "1"}
        try:
            subprocess.check_output(
                command, input=given, stderr=subprocess.STDOUT, cwd=scratch, env=variables, timeout=_TIME_LIMIT
            )
        except subprocess.TimeoutExpired:
            raise BuildError(f"{python} hung for {_TIME_LIMIT} s.", fix="Check that it can import torch.") from None
        except subprocess.CalledProcessError as error:
            last = (
                error.output.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {error.returncode}"
            )
            raise BuildError(
                f"{python} failed in {script.name}: {last}.", fix="Check that your job's imports work there."
            ) from None
        return json.loads(answer.read_bytes())
