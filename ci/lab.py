"""The real environments that the tests, the version matrix and the benchmarks work with.

They take gigabytes, so they are made once, in `$DSPREBUILD_LAB` (default: /var/tmp/dsprebuild-ci), and reused.
`python ci/lab.py NAME...` makes the named environments side by side.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(os.environ.get("DSPREBUILD_LAB", "/var/tmp/dsprebuild-ci"))
CHECKOUT = Path(__file__).resolve().parent.parent
BUILD_DIR = ROOT / "build"  # dsprebuild's toolchains and objects
USE_EVENT = "lab.use"  # This audit event tells `pytest --pure` that a test needs something real.
_PINS = "linked-packages.txt"

ENVIRONMENTS = {
    "cpu": ("3.11", ["torch==2.13.0", "deepspeed==0.20.3", "numpy"]),
    "cu117": ("3.10", ["torch==2.0.1", "deepspeed==0.9.2", "numpy<2", "pydantic<2", "setuptools<70"]),
    "py38": ("3.8", ["torch==2.0.1", "deepspeed==0.10.3", "numpy<2", "pydantic<2"]),
    "torch112": ("3.10", ["torch==1.12.1", "deepspeed==0.9.2", "numpy<2", "pydantic<2", "setuptools<70"]),
    "torch113": ("3.10", ["torch==1.13.1", "deepspeed==0.9.5", "numpy<2", "pydantic<2", "setuptools<70"]),
    "cu124": ("3.10", ["torch==2.5.1", "deepspeed==0.15.4", "numpy<2"]),
    "torch26": ("3.10", ["torch==2.6.0", "deepspeed==0.15.4", "numpy<2"]),
    "cu130": ("3.11", ["torch==2.14.1", "deepspeed==0.20.3", "numpy"]),
    "cu132": ("3.15", ["torch==2.16.0", "deepspeed==0.20.3", "numpy"]),
    # All that the offline GPU kit may assume of its host. A later typer would bring pydantic, which the kit must carry.
    "gpu-host": ("3.12", ["torch==2.11.0", "transformers==5.17.0", "lightning==2.6.6", "numpy==2.5.2", "typer<0.22"]),
}

# For each release of Triton whose kernels are tested: an environment, and what takes the place of its own Triton.
TRITONS = {
    "3.1": ("cu124", []),
    "3.2": ("torch26", []),
    "3.3": ("cu124", ["triton==3.3.1"]),
    "3.4": ("cu124", ["triton==3.4.0"]),
    "3.6": ("gpu-host", []),
    "3.9": ("cu132", []),
}
FLA = ("fla-core==0.6.2", "einops")


def run(*command, **options):
    return subprocess.run([str(word) for word in command], check=True, **options)


def uv(*arguments):
    run(sys.executable, "-m", "uv", "--quiet", *arguments, env={"UV_SYSTEM_CERTS": "1", **os.environ})


def once(folder, make):
    """`folder`, after `make(folder)` has succeeded in this run or an earlier one. Other callers wait meanwhile."""
    sys.audit(USE_EVENT, folder)
    if (folder / ".complete").exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            (folder / ".complete").touch()
    return folder


def conda_package(spec):
    """The prefix of a program from conda-forge, such as `minio-server`."""
    from dsprebuild.builder.toolchain.conda import Conda
    from dsprebuild.settings import load_settings

    sys.audit(USE_EVENT, spec)
    conda = Conda(load_settings(None)._replace(build_dir=BUILD_DIR))
    return conda.install(spec.replace(" ", "-").rstrip(".*"), [spec])


def interpreter(version):
    """The system's where it has that version, since every user can run it; otherwise conda-forge's."""
    system = Path(f"/usr/bin/python{version}")
    return system if system.exists() else conda_package(f"python {version}.*") / "bin/python"


def environment(name):
    """The prefix of an environment with torch and DeepSpeed, and nothing of ours. Don't change it."""
    version, requirements = ENVIRONMENTS[name]

    def make(prefix):
        uv("venv", "--seed", "--python", interpreter(version), prefix)
        (_install_for_cpu if name == "cpu" else install)(prefix, *requirements)

    return once(ROOT / "envs" / name, make)


def _install_for_cpu(prefix, torch, *others):
    """The default index has only torch's CUDA build. pip's own settings may know where the far smaller CPU build is."""
    python = prefix / "bin/python"
    subprocess.run([python, "-m", "pip", "install", "--no-compile", "--no-deps", f"{torch}+cpu"], capture_output=True)
    install(prefix, torch, *others)
    # One import leaves the bytecode that jobs need, for those of Slurm's unprivileged user, who cannot write it.
    variables = {"DS_ACCELERATOR": "cpu", "PYTHONDONTWRITEBYTECODE": "", "TRITON_CACHE_DIR": str(prefix / "triton")}
    run(python, "-c", "import deepspeed", env=os.environ | variables, stdout=subprocess.DEVNULL)


def extended(base, name, *requirements):
    """An environment with more packages than `base`, or with another DeepSpeed. Don't change it."""

    def make(prefix):
        without = ["deepspeed"] if any(each.startswith("deepspeed") for each in requirements) else []
        install(clone(environment(base), prefix, without=without), *requirements)

    return once(ROOT / "envs" / name, make)


def site_packages(prefix):
    return next(prefix.glob("lib/python3*/site-packages"))


def clone(base, prefix, *, copy=(), without=()):
    """A new environment that has `base`'s packages as links, in a moment. Those in `copy` may be edited.

    An installer that replaced a linked package would write into `base`. So the metadata is copied, since uv
    ignores linked metadata, and `install` holds every package to its version.
    """
    run(base / "bin/python", "-m", "venv", "--without-pip", prefix)
    for entry in site_packages(base).iterdir():
        if entry.name.partition("-")[0] in (*without, "__pycache__"):
            continue
        if entry.name in copy or entry.suffix == ".dist-info":
            shutil.copytree(entry, site_packages(prefix) / entry.name)
        else:
            (site_packages(prefix) / entry.name).symlink_to(entry)
    pins = [entry.stem.replace("-", "==") for entry in site_packages(prefix).glob("*.dist-info")]
    (prefix / _PINS).write_text("\n".join(pins))
    for script in (base / "bin").iterdir():
        if script.name in ("deepspeed", "ds_report", "dsprebuild", "pip", "torchrun"):
            body = script.read_text().partition("\n")[2]
            (prefix / "bin" / script.name).write_text(f"#!{prefix}/bin/python\n{body}")
            (prefix / "bin" / script.name).chmod(0o755)
    return prefix


def build_wheel(folder):
    """The checkout as a wheel."""
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, CHECKOUT)
    return next(folder.glob("dsprebuild-*.whl"))


def install(prefix, *requirements):
    pins = ["--constraint", _PINS] if (prefix / _PINS).exists() else []
    uv("--directory", prefix, "pip", "install", "--python", prefix / "bin/python", *pins, *requirements)
    return prefix


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        list(pool.map(environment, sys.argv[1:]))
