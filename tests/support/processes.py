"""Running the product and real jobs, as a user would."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import lab
from dsprebuild.builder.graph import SECOND_TRY

TRAIN = lab.CHECKOUT / "ci/train.py"
_TOOLS = re.compile(r"(x86_64-linux-gnu-)?(g?cc|[gc]\+\+|cpp|clang(\+\+)?|nvcc|ninja|as|ld)(-[0-9.]+)?")


def run(*command, status=0, variables=None, **options):
    """Run to the end, and require an exit status unless `status` is None. A variable that is None is unset."""
    process = subprocess.run(
        [str(word) for word in command], env=with_variables(variables), capture_output=True, text=True, **options
    )
    assert status in (None, process.returncode), f"exit {process.returncode}\n{process.stdout}\n{process.stderr}"
    return process


def start(*command, variables=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([str(word) for word in command], env=with_variables(variables), **pipes | options)


def with_variables(variables):
    return {name: str(value) for name, value in (os.environ | (variables or {})).items() if value is not None}


def as_a_user(folder):
    """The variables of someone who has set nothing of ours, and whose default cache is empty."""
    ours = {name: None for name in os.environ if name.startswith("DSPREBUILD_") and name != "DSPREBUILD_CUDA_MIRROR"}
    return ours | {"XDG_DATA_HOME": folder / "data", "VIRTUAL_ENV": None, "CONDA_PREFIX": None}


DSPREBUILD = (sys.executable, "-m", "dsprebuild")


def dsprebuild(*arguments, **options):
    """The command, from the checkout. Whatever goes wrong, it must show no traceback."""
    process = run(*DSPREBUILD, *arguments, **options)
    assert "Traceback" not in process.stderr and "failed unexpectedly" not in process.stderr, process.stderr
    return process


def dsprebuild_json(*arguments, **options):
    return json.loads(dsprebuild(*arguments, "--json", **options).stdout)


def second_tries(report):
    """How many files of a build needed all of torch's headers, and so took twice as long."""
    return Path(report["log"]).read_text().splitlines().count(SECOND_TRY)


def without_toolchain(*prefixes):
    """The start of a command that sees no compiler, no ninja and no CUDA toolkit."""
    folders = [*os.environ["PATH"].split(":"), *(prefix / "bin" for prefix in prefixes)]
    tools = {file.resolve() for folder in folders for file in Path(folder).glob("*") if _TOOLS.fullmatch(file.name)}
    managed = [folder for name in ("g++", "nvcc") for folder in lab.BUILD_DIR.glob(f"toolchains/{name}*")]
    kits = {folder.resolve() for folder in (*Path("/usr/local").glob("cuda*"), *managed) if folder.is_dir()}
    hidden = [word for tool in tools if tool.is_file() for word in ("--ro-bind", "/dev/null", tool)]
    hidden += [word for kit in kits for word in ("--tmpfs", kit)]
    return [shutil.which("bwrap"), "--dev-bind", "/", "/", "--die-with-parent", *hidden]


def free_port():
    """A port that nothing listens on, and that no other test gets for a minute.

    It is below those that the kernel hands out, and a connection that has just been closed holds it. Servers can bind
    it all the same, since they set SO_REUSEADDR.
    """
    while True:
        with socket.socket() as server, suppress(OSError):
            server.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(12_000)))
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            server.listen()
            with socket.create_connection(server.getsockname()):
                server.accept()[0].close()
            return port


def torchrun(prefix, ranks=2, script=TRAIN):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [prefix / "bin/torchrun", "--nproc-per-node", ranks, *address, script]


def losses(output):
    return json.loads(re.search(r"losses: (\[.*?\])", output)[1])
