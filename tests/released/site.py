"""A folder with a cache, a store and an environment, and the commands that work on them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from released.stand_in import make_environment

STORED = Path(__file__).parents[1] / "stored"
EXAMPLES = STORED / "0.1.0"
TRUSTED_KEY = EXAMPLES / "test-key.pub"
COMMAND = Path(sys.executable).with_name("dsprebuild")
_PATIENCE = 600


class Site:
    """The cache starts as a copy of `stored/0.1.0/site/cache`, and the store is empty."""

    def __init__(self, packages, folder):
        self.packages = packages
        self.folder = folder
        self.cache = shutil.copytree(EXAMPLES / "site/cache", folder / "cache")
        self.store = folder / "store"
        # Nothing of this machine's configuration, and none of its GPUs, reaches a command.
        self.variables = {
            "PATH": f"{folder}/bin:{COMMAND.parent}:/usr/bin:/bin",
            "HOME": folder / "home",
            "CUDA_VISIBLE_DEVICES": "",
            "AWS_EC2_METADATA_DISABLED": "true",
            "DSPREBUILD_CACHE": self.cache,
            "DSPREBUILD_CUDA_MIRROR": folder / "cuda-mirror",
            "DSPREBUILD_STORE": self.store,
            "DSPREBUILD_SITE_STORE": folder / "site-store",
        }

    @cached_property
    def environment(self):
        return make_environment(self.folder / "env", self.packages)

    @property
    def python(self):
        return self.environment / "bin/python"

    def write(self, name, content, mode=0o644):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        file.chmod(mode)
        return file

    def restore(self, example):
        """Put a stored folder's files here. They were written in /srv/site, by a dsprebuild in /srv/tools."""
        places = {"/srv/site": self.folder, "/srv/tools/bin/python": sys.executable}
        for name, content in contents(example).items():
            for then, now in places.items() if not name.endswith((".cubin", ".json", ".so", ".whl", ".zip")) else ():
                content = content.replace(then.encode(), os.fsencode(now))
            self.write(name, content, 0o755 if content.startswith(b"#!") else 0o644)

    def execute(self, *command, input="", **variables):
        """Run any program to its end. A variable that is None is unset."""
        options = self._options(variables)
        return subprocess.run(list(map(str, command)), input=input, capture_output=True, timeout=_PATIENCE, **options)

    def run(self, *arguments, **variables):
        process = self.execute(COMMAND, *arguments, **variables)
        assert "Traceback" not in process.stderr, process.stderr
        return process

    def report(self, *arguments, **variables):
        """A command's exit status and its `--json` output."""
        end = arguments.index("--") if "--" in arguments else len(arguments)
        process = self.run(*arguments[:end], "--json", *arguments[end:], **variables)
        assert process.stdout, process.stderr
        return {"exit": process.returncode, "json": json.loads(process.stdout)}

    def json(self, *arguments, **variables):
        """The `--json` output of a command that must succeed."""
        report = self.report(*arguments, **variables)
        assert report["exit"] == 0, report
        return report["json"]

    def job(self, code, **variables):
        """Run Python in the environment, where the hook is installed."""
        return self.execute(self.python, "-c", code, **variables)

    @contextmanager
    def serving(self, *flags, **variables):
        """Yields the URL of `dsprebuild serve`, on loopback."""
        command = [str(word) for word in (COMMAND, "serve", "--port", 0, *flags)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, **self._options(variables)) as server:
            try:
                url = server.stdout.readline().strip()
                _wait_for_port(urlsplit(url).port, server)
                yield url
            finally:
                server.terminate()

    def _options(self, variables):
        chosen = {name: str(value) for name, value in (self.variables | variables).items() if value is not None}
        return {"env": chosen, "cwd": self.folder, "text": True, "umask": 0o022}


def _wait_for_port(port, server):
    while server.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise AssertionError("The server did not start.")


def age(*folders, days=2):
    """Make all that is in these folders look old."""
    then = time.time() - days * 86400
    for path in (path for folder in folders for path in folder.rglob("*")):
        os.utime(path, (then, then))


def contents(folder):
    """Every file's bytes, by its path in the folder."""
    return {str(file.relative_to(folder)): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}


def copy_store(source, destination):
    """A checkout may let its group write, and dsprebuild would not trust such a store."""
    shutil.copytree(source, destination).chmod(0o755)
    return destination
