"""Packages that compile in their setup.py: our toy, and real ones as pip builds them."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import unearth

import lab
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.packing import File, pack_whole, wheel_text
from dsprebuild.cache.contents import listing_of
from dsprebuild.cache.publisher import Publisher, describe_wheel
from dsprebuild.formats import BLANK_ID
from dsprebuild.model import trust
from dsprebuild.model.document import fingerprint
from dsprebuild.model.manifest import Artifact, Identity, Manifest, Provenance, Requirements
from dsprebuild.model.package import GPUS, SOURCE, VARIABLES, Spec, op_of
from dsprebuild.model.wheel import Record
from dsprebuild.node.hashing import content_of
from support.artifacts import STACK
from support.processes import run, without_toolchain

CAUSAL_CONV1D = "causal-conv1d==1.7.0"
TOY = Path(__file__).with_name("toy_package")

# This nvcc leaves out the other archs, which would take four times as long and which no test reads.
_NVCC_FOR_8_0 = """#!/bin/bash
words=()
while [ $# -gt 0 ]; do
    if [[ $1 = -gencode && $2 != *sm_80 ]]; then shift; else words+=("$1"); fi
    shift
done
exec {nvcc} "${{words[@]}}"
"""


def make_wheel(
    folder,
    spec="flash-attn",
    version="2.8.3",
    *,
    name="flash-attn",
    arch="8.0",
    stack=STACK,
    key=None,
    edit=0,
    requires="",
):
    """The record and the file of a package with no binary, made in a millisecond. Each edit is another source."""
    spec, stack, archs = Spec.parse(spec), stack._replace(provider="package"), parse_archs(arch)
    inputs = {SOURCE: f"{edit:064}", VARIABLES: fingerprint(spec.variables), GPUS: arch}
    manifest = Manifest(
        Identity(op_of(name), "cuda", "setup.py", stack, inputs),
        Requirements(None, archs, (), (), (), {}),
        Provenance(version, str(spec), "g++ 12.4.0 (managed)", "", {}, ("audited", "loaded"), generation=edit),
        {},
    )
    filename = stack.format.wheel_filename(manifest.to_json(), BLANK_ID)
    module, local, _ = filename.split("-", 2)
    required = f"Requires-Dist: {requires}\n" if requires else ""
    files = {
        f"{module}/__init__.py": File(f"TORCH, ARCH = {stack.torch!r}, {arch!r}\n".encode()),
        f"{module}/tool": File(b"#!/bin/sh\n", is_executable=True),
        f"{module}-{local}.dist-info/METADATA": File(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {local}\n{required}".encode()
        ),
        f"{module}-{local}.dist-info/WHEEL": File(wheel_text(filename).encode()),
    }
    listing = listing_of((path, content_of(file.data), file.is_executable) for path, file in files.items())
    artifact = Artifact.of(manifest._replace(files={manifest.main_file: content_of(listing)}))
    artifact = trust.sign(artifact, key) if key else artifact
    folder.mkdir(exist_ok=True)
    file = pack_whole(artifact, files, listing, folder)
    return Record(artifact, describe_wheel(file)), file


def publish(cache, folder, *arguments, **traits):
    record, file = make_wheel(folder, *arguments, **traits)
    Publisher(cache).prepare()
    Publisher(cache).publish(record, file)
    return record


def toy(folder):
    """A copy of the toy's source, to edit."""
    return Path(shutil.copytree(TOY, folder / "toy", ignore=shutil.ignore_patterns("__pycache__")))


def toy_sdist(folder):
    folder.mkdir(exist_ok=True)
    with tarfile.open(file := folder / "toy_kernels-1.2.tar.gz", "w:gz") as archive:
        archive.add(TOY, "toy_kernels-1.2")
    return file


def toy_answers(prefix, **variables):
    """What the toy's code says, in a process that sees no compiler."""
    script = "import json, torch, toy_kernels as toy; print(json.dumps({**toy.facts(), 'scaled': toy.scale(3)}))"
    return json.loads(run(*without_toolchain(prefix), prefix / "bin/python", "-c", script, variables=variables).stdout)


def sdist(requirement):
    """The source archive on the index."""

    def make(folder):
        folder.mkdir()
        finder = unearth.PackageFinder(no_binary=[":all:"])
        os.umask(mask := os.umask(0o022))
        finder.download_and_unpack(finder.find_best_match(requirement).best.link, folder / "unpacked", folder)
        os.umask(mask)  # unearth has set it to 0.
        shutil.rmtree(folder / "unpacked")

    return next(lab.once(lab.ROOT / "stock" / f"sdist-{fingerprint(requirement)}", make).glob("*.tar.gz"))


def toolkit_for_stock(prefix, home, nvcc=None):
    """The variables for our nvcc 12.4 and torch's libraries, laid out as the whole toolkit that a setup.py expects."""
    tools, packages = lab.BUILD_DIR / "toolchains/nvcc-12.4", lab.site_packages(prefix) / "nvidia"
    for name in ("bin", "lib64"):
        (home / name).mkdir(parents=True)
    (home / "bin/nvcc").write_text((nvcc or '#!/bin/sh\nexec {nvcc} "$@"\n').format(nvcc=tools / "bin/nvcc"))
    (home / "bin/nvcc").chmod(0o755)
    (home / "include").symlink_to(tools / "targets/x86_64-linux/include")
    for library in packages.glob("cu*/lib/lib*.so.[0-9][0-9]"):
        (home / "lib64" / library.stem).symlink_to(library)
    return {"CUDA_HOME": home, "CPATH": ":".join(map(str, packages.glob("cu[brs]*/include")))}


def pip_wheel(prefix, requirement, folder):
    """The command and the variables with which pip compiles a package. Its setup.py is told not to download."""
    options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-index", "--wheel-dir", folder]
    forced = {f"{name}_FORCE_BUILD": "TRUE" for name in ("CAUSAL_CONV1D", "GROUPED_GEMM")}
    variables = {**forced, "PATH": f"{prefix}/bin:{os.environ['PATH']}", "MAX_JOBS": 1}
    return [prefix / "bin/python", "-m", "pip", "wheel", *options, sdist(requirement)], variables


def stock_wheel_for_8_0(stack, requirement):
    """It takes minutes, so the lab keeps it."""
    prefix = lab.environment(stack)

    def make(folder):
        command, variables = pip_wheel(prefix, requirement, folder)
        run(*command, variables=variables | toolkit_for_stock(prefix, folder / "toolkit", _NVCC_FOR_8_0))

    name = f"wheel-{fingerprint([lab.ENVIRONMENTS[stack], requirement, _NVCC_FOR_8_0])}"
    return next(lab.once(lab.ROOT / "stock" / name, make).glob("*.whl"))
