"""Writes the kit, and rehearses it on a machine that has no GPU. `ci/gpu` calls this."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import unearth

import lab

MAX_BYTES = 50_000_000
# DeepSpeed 0.20.3 imports its Triton kernels only when they are asked for, so no job needs Triton's C helper.
DEEPSPEED = "deepspeed==0.20.3"
# A later pydantic needs a recent typing-extensions, and the host's own copy must stay in use.
CARRIED = [DEEPSPEED, "accelerate==1.15.0", "pydantic<2.10", "pip", "setuptools", "wheel"]
# The first four come with the host's torch and transformers. The last installs toolchains, which takes a network.
LEFT_OUT = ["torch", "numpy", "huggingface-hub", "safetensors", "py-rattler"]
PACKAGE = "causal-conv1d==1.7.0"
PYTHON, GLIBC_MINOR = "3.12", 28
STARTER = "from gpu_kit.main import main\n\nraise SystemExit(main())\n"
WITHOUT_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def pack(kit):
    if kit.exists() and not (kit / "gpu_kit/main.py").is_file() and (kit.is_file() or any(kit.iterdir())):
        sys.exit(f"{kit} holds something other than a kit. Name a new or empty folder.")
    for part in ("gpu_kit", "wheels"):
        shutil.rmtree(kit / part, ignore_errors=True)
    shutil.copytree(Path(__file__).parent, kit / "gpu_kit", ignore=shutil.ignore_patterns("__pycache__", "pack.py"))
    (kit / "run.py").write_text(STARTER)
    collect_wheels(kit / "wheels")
    size = sum(file.stat().st_size for file in kit.rglob("*") if file.is_file())
    if size > MAX_BYTES:
        sys.exit(f"The kit has {size / 1e6:.1f} MB, over its limit of {MAX_BYTES / 1e6:.0f}. Add to LEFT_OUT.")
    print(f"Packed {size / 1e6:.1f} MB. On the GPU host: python3 {kit / 'run.py'} --report report.json", flush=True)


def collect_wheels(folder):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory() as scratch:
        wanted, left_out, pinned = (Path(scratch, name) for name in ("wanted.in", "left-out.txt", "pinned.txt"))
        own = lab.build_wheel(Path(scratch))
        wanted.write_text("\n".join([*CARRIED, f"dsprebuild[build] @ {own.as_uri()}"]))
        left_out.write_text("\n".join(LEFT_OUT))
        target = ["--python-version", PYTHON, "--python-platform", f"x86_64-manylinux_2_{GLIBC_MINOR}"]
        unlisted = ["--no-emit-package=dsprebuild", "--no-emit-package=deepspeed"]
        lab.uv("pip", "compile", wanted, "--excludes", left_out, *target, *unlisted, "--output-file", pinned)
        platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, GLIBC_MINOR + 1)]
        target = ["--python-version", PYTHON, "--platform=manylinux2014_x86_64", *platforms]
        lab.run(*pip, "download", "--no-deps", "--only-binary=:all:", *target, "--dest", folder, "-r", pinned)
        # DeepSpeed is published as source. Its wheel is pure Python unless a DS_BUILD variable asks for ops.
        plain = {name: value for name, value in os.environ.items() if not name.startswith("DS_BUILD")}
        lab.run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, DEEPSPEED, env=plain)
        shutil.copy(own, folder)
        finder = unearth.PackageFinder(no_binary=[":all:"])  # pip would run its setup.py.
        finder.download_and_unpack(finder.find_best_match(PACKAGE).best.link, Path(scratch, "source"), folder)


def rehearse(arguments):
    python = lab.environment("gpu-host") / "bin/python"
    kit = lab.ROOT / "gpu-kit"
    pack(kit)
    os.environ.pop("PYTHONPATH", None)  # it leads to the checkout, which the GPU host lacks
    defaults = ["--rehearsal", "--time-scale", "30", "--report", lab.ROOT / "gpu-rehearsal.json"]
    os.execvp(WITHOUT_NETWORK[0], [*WITHOUT_NETWORK, python, kit / "run.py", *defaults, *arguments])


def main():
    parser = argparse.ArgumentParser("ci/gpu", description="The offline GPU kit.", allow_abbrev=False)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--pack", metavar="DIR", type=Path, help="write the kit into DIR")
    action.add_argument("--rehearse", nargs=argparse.REMAINDER, help="pack it and run it here, with these arguments")
    options = parser.parse_args()
    if options.pack:
        pack(options.pack.absolute())
    else:
        rehearse(options.rehearse)


if __name__ == "__main__":
    main()
