"""Well-formed artifacts and wheels in a millisecond, for tests that never load them."""

import zipfile
from pathlib import Path

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.cache.publisher import Publisher, describe_wheel
from dsprebuild.cache.reader import Cache
from dsprebuild.formats import v1
from dsprebuild.model import trust, wheel
from dsprebuild.model.manifest import Artifact, Identity, Manifest, Provenance, Requirements, Stack
from dsprebuild.node.environment import Environment
from dsprebuild.node.hashing import content_of
from dsprebuild.settings import merge_settings

STACK = Stack("cp311", "x86_64", "2.5.1+cu124", "12.4", False, "0123456789abcdef")
SOURCE, SOURCE_TEXT = "ops/csrc/op.cpp", b"// the op\n"


def settings(**flags):
    """Only what is given, whatever this machine's variables and files say."""
    return merge_settings({name: str(value) for name, value in flags.items()}, {}, [])


def open_cache(location, **flags):
    return Cache.open(settings(cache=location, **flags))


def listed_in(cache):
    """Every record that the indexes list."""
    return [record for key in cache.stacks() for op in cache.ops(key) for record in cache.index(key, op).records]


def make_artifact(
    op="fused_adam",
    *,
    binary=b"binary",
    arch="",
    cpu=None,
    stack=STACK,
    accelerator="cuda",
    symbols=None,
    libraries=(),
    loads_first=(),
    key=None,
    **provenance,
):
    archs = parse_archs(arch) if arch else ()
    ptx = tuple(each.cubin for each in archs if each.ptx)
    manifest = Manifest(
        Identity(op, accelerator, f"{op}.Builder", stack, {SOURCE: content_of(SOURCE_TEXT).sha256}),
        Requirements(cpu, tuple(each.cubin for each in archs), ptx, (12, 4) if ptx else (), libraries, symbols or {}),
        Provenance("0.15.4", "recipe", "g++ 12.4.0 (managed)", "", {}, ("audited", "loaded"))._replace(**provenance),
        {f"{op}.so": content_of(binary)},
        loads_first,
    )
    return trust.sign(Artifact.of(manifest), key) if key else Artifact.of(manifest)


def make_wheel(folder, artifact, binary=b"binary", extra=None):
    """Returns the record and the wheel's file. `extra` adds or replaces members."""
    name, version = artifact.project, v1.project_version(artifact.id)
    inside, info = artifact.folder_in_wheel, f"{name.replace('-', '_')}-{version}.dist-info"
    tag = "-".join(v1.wheel_tag(artifact.signed))
    members = {
        f"{inside}/{artifact.manifest.main_file}": binary,
        f"{inside}/manifest.json": artifact.dump(),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        f"{info}/RECORD": "",
    }
    file = Path(folder, artifact.wheel_filename)
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as archive:
        for member, data in (members | (extra or {})).items():
            archive.writestr(zipfile.ZipInfo(member), data, zipfile.ZIP_DEFLATED)
    return wheel.Record(artifact, describe_wheel(file)), file


def publish(cache, folder, op="fused_adam", *, binary=b"binary", **traits):
    """Make an artifact, with its wheel in `folder`, and publish it. Returns its record."""
    record, file = make_wheel(folder, make_artifact(op, binary=binary, **traits), binary)
    Publisher(cache).prepare()
    Publisher(cache).publish(record, file)
    return record


def stand_in_environment(prefix, stack=STACK):
    """An environment that the artifacts above fit, with just enough of DeepSpeed's files."""
    site = Path(prefix, "site-packages")
    builders = "".join(
        f'class {op.title().replace("_", "")}Builder(OpBuilder):\n    NAME = "{op}"\n'
        for op in ("async_io", "cpu_adam", "fused_adam", "pin_memory", "quantizer")
    )
    files = {
        SOURCE: SOURCE_TEXT.decode(),
        "ops/op_builder/ops.py": builders,
        "git_version_info_installed.py": "version='0.15.4'",
    }
    for name, text in files.items():
        (site / "deepspeed" / name).parent.mkdir(parents=True, exist_ok=True)
        (site / "deepspeed" / name).write_text(text)
    python = f"{prefix}/bin/python"
    roots = {"deepspeed": site / "deepspeed", "extension": site / "torch"}
    return Environment(python, Path(prefix), Path(prefix), (site,), site / "torch", *stack[:6], roots)


def with_stack(environment, stack):
    names = ("abi", "machine", "torch_version", "cuda", "cxx11_abi", "torch_build")
    return environment._replace(**dict(zip(names, stack, strict=False)))


def with_triton(environment, root):
    return environment._replace(roots={**environment.roots, "triton": root})
