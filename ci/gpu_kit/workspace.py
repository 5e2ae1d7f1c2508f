"""The throw-away environment that lies over the host's, and the ways to run programs in it."""

import importlib.metadata
import json
import os
import re
import shutil
import site
import socket
import sys
import sysconfig
import venv
from pathlib import Path

from .hiding.compilers import is_compiler
from .runner import expect

SOURCE = Path(__file__).parent
WHEELS = SOURCE.parent / "wheels"
# These are taken from the kit even if the host has them. ninja's module finds its program only in its own environment.
_ALWAYS_OURS = ("deepspeed", "dsprebuild", "ninja")
_HOST_SETTINGS = re.compile(r"DSPREBUILD_|DS_|TORCH_|TRITON_|ACCELERATE_|SLURM_|PIP_|XDG_|PYTHON|VIRTUAL_ENV$")
_NO_NETWORK = {
    "HF_HUB_OFFLINE": 1,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": 1,
    "NCCL_DEBUG": "WARN",
    "RES_OPTIONS": "timeout:1 attempts:1",  # torch looks up the names of its peers, and no name server answers
}


class Workspace:
    """`kept` holds the environment and what compilers made, for the next run. `fresh` starts empty in every run."""

    def __init__(self, folder, *, is_rehearsal):
        self.is_rehearsal = is_rehearsal
        self.kept, self.fresh = folder / "kept", folder / "fresh"
        self.prefix = self.kept / "env"
        self.python = self.prefix / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(self.prefix)}))
        self.stand_in_driver = self.fresh / "driver/libnvidia-ml.so.1"

    def clear(self):
        shutil.rmtree(self.fresh, ignore_errors=True)
        for name in ("home", "tmp", "path", "no-toolkit", "driver"):
            (self.fresh / name).mkdir(parents=True)
        (self.fresh / "config.toml").write_text("version = 1\n")

    def create(self, attempt):
        """Makes a real environment, so that Python itself starts the hook, and returns the wheels that it holds."""
        venv.create(self.prefix, symlinks=True)
        # The first line keeps bytecode out of the host's folders, also in programs that get none of our variables.
        lines = [f"import sys; sys.pycache_prefix = {str(self.kept / 'bytecode')!r}"]
        lines += [f"import site; site.addsitedir({folder!r})" for folder in _host_folders()]
        (self.site / "_host.pth").write_text("\n".join(lines) + "\n")

        wheels = [wheel for wheel in sorted(WHEELS.glob("*.whl")) if _is_needed(wheel.name.partition("-")[0])]
        # Installing DeepSpeed again would make stock JIT compile again. Our own wheel changes under one version.
        new = [wheel for wheel in wheels if wheel.name.startswith("dsprebuild-") or not self._has(wheel)]
        for package in self.site.glob("dsprebuild*"):
            shutil.rmtree(package) if package.is_dir() else package.unlink()
        pip = next(WHEELS.glob("pip-*.whl")) / "pip"
        options = ["--quiet", "--no-index", "--no-deps", "--ignore-installed", "--no-compile", "--no-cache-dir"]
        attempt.run(self.python, pip, "install", *options, *new, variables=self.variables(PIP_CONFIG_FILE=os.devnull))

        for folder in filter(os.path.isabs, os.get_exec_path()):
            for program in Path(folder).glob("*"):
                link = self.fresh / "path" / program.name
                if not is_compiler(program.name) and not link.is_symlink():
                    link.symlink_to(program)
        if self.is_rehearsal:
            attempt.run("g++", "-shared", "-fPIC", "-xc", SOURCE / "driver.c", "-o", self.stand_in_driver)
            self.stand_in_driver.with_name("libcuda.so.1").symlink_to(self.stand_in_driver)
        return [_release(wheel) for wheel in wheels]

    def driver_for_triton(self, attempt):
        """In a rehearsal, returns the variables for a driver that has every function of Triton's C modules."""
        if not self.is_rehearsal:
            return {}
        header = next(file for each in _host_folders() for file in Path(each).glob("triton/*/nvidia/include/cuda.h"))
        names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header.read_text())))
        source = self.folder(attempt) / "others.c"
        source.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 100; }}\n" for name in names))
        library = source.with_name("libcuda.so.1")
        attempt.run("g++", "-shared", "-fPIC", "-xc", SOURCE / "driver.c", "-xc", source, "-o", library)
        return {"LD_LIBRARY_PATH": f"{library.parent}:{self.variables()['LD_LIBRARY_PATH']}"}

    def _has(self, wheel):
        return (self.site / f"{_release(wheel)}.dist-info").is_dir()

    def variables(self, cache="main", sees_gpu=True, **more):
        """For a program that sees the compilers. Each cache has a store of its own."""
        ours = {
            "PATH": f"{self.prefix / 'bin'}:{os.environ['PATH']}",
            "HOME": self.fresh / "home",
            "TMPDIR": self.fresh / "tmp",
            "CUDA_HOME": _toolkit(),
            "OMP_NUM_THREADS": 1,
            "PYTHONUNBUFFERED": 1,
            "PYTHONFAULTHANDLER": 1,
            "DSPREBUILD_CONFIG": self.fresh / "config.toml",
            "DSPREBUILD_CACHE": self.fresh / "caches" / cache,
            "DSPREBUILD_STORE": self.fresh / "stores" / cache,
            "DSPREBUILD_SITE_STORE": self.fresh / "stores/site",
            "DSPREBUILD_ON_MISS": "error",
        }
        if not sees_gpu:
            ours["CUDA_VISIBLE_DEVICES"] = ""
        elif self.is_rehearsal:
            libraries = filter(None, [str(self.stand_in_driver.parent), os.environ.get("LD_LIBRARY_PATH")])
            ours |= {"LD_LIBRARY_PATH": ":".join(libraries), "CUDA_VISIBLE_DEVICES": None}
        theirs = {name: value for name, value in os.environ.items() if not _HOST_SETTINGS.match(name)}
        merged = theirs | _NO_NETWORK | ours | more
        return {name: str(value) for name, value in merged.items() if value is not None}

    def dsprebuild(self, attempt, *arguments, **variables):
        command = [self.prefix / "bin/dsprebuild", *arguments, "--json"]
        return json.loads(attempt.run(*command, variables=self.variables(**variables)))

    def job(self, attempt, script, *arguments, launcher=(), **variables):
        """Runs a script of `jobs/` as a single rank, and adds what it ran to the report. Returns standard output."""
        answer = self.folder(attempt) / "answer.json"
        answer.unlink(missing_ok=True)
        rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port()}
        ours = {"KIT_ANSWER": answer, "KIT_REHEARSAL": 1 if self.is_rehearsal else None, **rank}
        command = [*launcher, self.python, SOURCE / "jobs" / f"{script}.py", *arguments]
        try:
            return attempt.run(*command, variables=self.variables(**ours | variables))
        finally:  # a job that fails has still run something
            said = json.loads(answer.read_text()) if answer.exists() else {"ran": [], "gpu": False, "facts": {}}
            attempt.ran += said["ran"]
            attempt.gpu_code_ran |= said["gpu"]
            attempt.facts |= said["facts"]

    def stock_job(self, attempt, script, *arguments, **variables):
        """A job with the hook off, in which DeepSpeed compiles for itself."""
        # Some toolkits lack the headers of cuBLAS and its kin. torch's packages have them, and are searched last.
        headers = [found for folder in _host_folders() for found in Path(folder).glob("nvidia/*/include")]
        stock = {
            "DSPREBUILD_DISABLE": 1,
            "TORCH_EXTENSIONS_DIR": self.kept / "jit",
            "MAX_JOBS": attempt.cores,
            "CPLUS_INCLUDE_PATH": ":".join(map(str, headers)) or None,
            "TORCH_CUDA_ARCH_LIST": "9.0" if self.is_rehearsal else None,
        }
        self.job(attempt, script, *arguments, **stock | variables)

    def hidden_job(self, attempt, script, *arguments, loads=(), **variables):
        """A job that has no compiler. It fails if the job compiled, or if the hook did not load the ops in `loads`."""
        folder = self.folder(attempt)
        audit_log, programs, compiled = folder / "audit.jsonl", folder / "programs.txt", folder / "compiled"
        hidden = {
            "PATH": self.fresh / "path",
            "CUDA_HOME": self.fresh / "no-toolkit",
            **dict.fromkeys(("CC", "CXX", "CUDA_PATH", "CUDACXX")),
            "PYTHONPATH": SOURCE / "hiding",
            "KIT_PROGRAMS": programs,
            **dict.fromkeys(("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), compiled),
            "DSPREBUILD_AUDIT_LOG": audit_log,
        }
        audit_log.unlink(missing_ok=True)
        self.job(attempt, script, *arguments, **hidden | variables)
        expect(programs.exists(), "The guard that hides the compilers did not start in the job.")
        attempt.facts["programs"] = sorted(set(programs.read_text().splitlines()))
        suffixes = (".so", ".o", ".ninja") if "KIT_ALLOWED" in variables else (".so", ".o", ".ninja", ".cubin")
        made = [str(file) for file in compiled.rglob("*") if file.suffix in suffixes]
        expect(not made, f"The job compiled: {made}")
        events = [json.loads(line) for line in audit_log.read_text().splitlines()] if audit_log.exists() else []
        loaded = {event["op"]: event["artifact"] for event in events if event["event"] == "load"}
        attempt.facts["loaded"] = loaded
        expect(set(loads) <= set(loaded), f"The audit log shows loads of {sorted(loaded)}, not of all of {loads}.")
        hook = f"the hook loaded {', '.join(loaded)}" if loaded else "the hook loaded nothing"
        attempt.ran.append(f"The compilers were hidden, none ran, and {hook}.")
        return events

    def folder(self, attempt):
        folder = self.fresh / "checks" / attempt.name
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _host_folders():
    """Where this Python finds its packages: its site folders, and whatever PYTHONPATH adds."""
    folders = [*os.environ.get("PYTHONPATH", "").split(":"), site.getusersitepackages(), *site.getsitepackages()]
    return [folder for folder in sys.path if folder in folders and os.path.isdir(folder)]


def _is_needed(distribution):
    """A package that the host has is left to the host, since its torch or transformers may depend on that version."""
    return distribution in _ALWAYS_OURS or not any(importlib.metadata.distributions(name=distribution))


def _release(wheel):
    return "-".join(wheel.name.split("-")[:2])


def _toolkit():
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", nvcc and Path(nvcc).resolve().parent.parent]
    return next((home for home in homes if home and Path(home, "bin/nvcc").exists()), None)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
