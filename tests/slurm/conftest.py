"""A site that an unprivileged user can work in."""

import os
import shutil
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import lab
from dsprebuild.node.finding import environment_at
from support import artifacts, toy
from support.processes import run
from support.slurm import AS_USER, NODES, USER

# Lets a test hold the toy's build up, or break it, by a variable.
_STEERABLE = """
    def sources(self):
        import os, time
        gate = os.environ.get("TOY_GATE", "")
        while os.path.exists(gate):
            open(gate + ".reached", "w").close()
            time.sleep(0.1)
        return [os.environ.get("TOY_SOURCE", "csrc/toy.cpp")]
"""


@pytest.fixture(scope="session")
def public_env(once_a_run, cpu_base, own_wheel):
    """Every user can run it and build in it. It has the toy op, and `support.artifacts` fit it."""
    return once_a_run("public", partial(_make_public_env, cpu_base, own_wheel))


def _make_public_env(base, wheel, prefix):
    toy.plant(lab.install(lab.clone(base, prefix, copy=["deepspeed"]), f"{wheel}[build]"))
    with toy.builder(prefix).open("a") as file:
        file.write(_STEERABLE)
    toy.source(prefix).with_name("broken.cpp").write_text("int answer = no_such_name;\n")
    (lab.site_packages(prefix) / "deepspeed" / artifacts.SOURCE).write_bytes(artifacts.SOURCE_TEXT)
    # The user cannot keep bytecode here. compileall does not follow links, so it leaves torch alone.
    run(prefix / "bin/python", "-m", "compileall", "-qq", lab.site_packages(prefix), status=None)


class Site:
    """A folder that all can read, with a home for the user. Nodes share a disk, so their folders have their names."""

    def __init__(self, folder, env):
        self.folder, self.env = folder, env
        self.cache, self.home = folder / "cache", folder / "home"
        self.config, self.log = folder / "config.toml", folder / "prolog.log"
        self.home.mkdir()
        os.chown(self.home, USER.pw_uid, USER.pw_gid)
        self.variables = {name: None for name in os.environ if name.startswith(("DSPREBUILD_", "XDG_", "TRITON_"))}
        self.variables |= {
            "HOME": self.home,
            "PATH": f"{env}/bin:/usr/bin:/bin",
            "TORCH_EXTENSIONS_DIR": self.home / "jit",
            "DSPREBUILD_CONFIG": self.config,
        }
        self.configure(self.cache)

    def configure(self, cache):
        self.config.write_text(
            f'cache = "{cache}"\nsite_store = "site-{{node}}"\n'
            'store = "home/store-{node}"\nbuild_dir = "home/build-{node}"\n'
        )

    def publish(self, *ops, **traits):
        traits = {"stack": environment_at(self.env).stack("deepspeed"), "accelerator": "cpu", **traits}
        return [artifacts.publish(artifacts.open_cache(self.cache), self.folder / "dist", op, **traits) for op in ops]

    def dsprebuild(self, *arguments, **options):
        process = run(self.env / "bin/dsprebuild", *arguments, **options)
        assert "Traceback" not in process.stderr, process.stderr
        return process

    def set_up(self, *flags):
        """Returns the lines for slurm.conf."""
        own = ["--env", self.env, "--config", self.config, "--log", self.log]
        return self.dsprebuild("slurm", "setup", self.folder / "scripts", *own, *flags).stdout.splitlines()

    def as_user(self, *command, variables=None, runner=run, **options):
        return runner(*AS_USER, *command, variables=self.variables | (variables or {}), cwd=self.home, **options)

    def artifacts(self, store):
        return sorted(file.stem for file in self.folder.glob(f"{store}/v1/*/*/*/*.so"))

    def allow_builds(self, toolchains):
        self.as_user("mkdir", *(f"build-{node}" for node in NODES), "cache")
        self.cache = self.home / "cache"
        self.configure(self.cache)
        for node in NODES:
            (self.home / f"build-{node}/toolchains").symlink_to(toolchains)


@pytest.fixture
def site(shared, public_env):
    folder = Path(tempfile.mkdtemp(dir=shared))
    folder.chmod(0o755)
    yield Site(folder, public_env)
    shutil.rmtree(folder)


class _Counting(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(site):
    """Makes the site's cache a web server that lists its `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Counting, directory=site.cache)) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        site.configure(server.url)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
