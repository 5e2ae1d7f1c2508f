"""Large caches. Neither a node nor a publisher should feel their size, and maintenance must cope."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import requests

from benchmarks.row import Row
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.cache import layout
from dsprebuild.cache.contents import wheel_metadata
from dsprebuild.cache.index import OpIndex, dump_names, project_page
from dsprebuild.cache.publisher import Publisher
from dsprebuild.formats import v1
from dsprebuild.lookups import look_up, usual_ops
from dsprebuild.model import document
from dsprebuild.model.manifest import Artifact, Content
from dsprebuild.model.selection import OpRequest
from dsprebuild.model.wheel import Record
from dsprebuild.node.facts import Description, Node
from dsprebuild.node.hashing import content_of
from dsprebuild.resolver.resolver import Miss, Resolver
from dsprebuild.resolver.stores import WritableStore
from support import artifacts
from support.processes import DSPREBUILD
from support.server import running_server

SMALL, MEDIUM, LARGE = 100, 10_000, 100_000
OPS = ("fused_adam", "cpu_adam", *(f"op_{number}" for number in range(18)))  # about as many as DeepSpeed has
ARCHS = ("7.0", "7.5", "8.0", "8.9", "9.0")
INPUTS = {f"ops/csrc/includes/header_{number}.h": content_of(b"").sha256 for number in range(14)}
FLAGS = {tool: [f"-DSOME_LONG_DEFINITION_{number}" for number in range(12)] for tool in ("cxx", "nvcc")}
ROUNDS = 60
HOLE = b"\0"  # A file of this one byte takes no block on the disk.


def measure(scratch: Path) -> Iterator[Row]:
    yield from quick(scratch)
    yield from whole_listings(scratch / f"cache-{LARGE}")


def quick(scratch: Path) -> Iterator[Row]:
    """All rows but those of the commands that parse every record."""
    roots = {size: fill(scratch / f"cache-{size}", size) for size in (SMALL, MEDIUM, LARGE)}
    os.sync()  # Otherwise the first publish would wait for all those files.
    yield from everyday_work(scratch, roots)
    yield from maintenance(roots[LARGE])


def everyday_work(scratch, roots):
    """Each runs in this process, since the start of a command would hide any growth."""
    environment = artifacts.stand_in_environment(scratch / "env", stack(0))
    write(environment.roots["deepspeed"], dict.fromkeys(INPUTS, b""))

    def empty_node(root):
        node = Node(environment, described=Description(parse_archs("8.0")))
        return Resolver(artifacts.settings(cache=root), node, WritableStore(Path(tempfile.mkdtemp(dir=scratch))))

    def status(root, turn):
        resolver = empty_node(root)
        return lambda: all(each.found for each in look_up(resolver, "cuda", usual_ops(resolver, "cuda")))

    def load(root, turn):
        resolver = empty_node(root)
        return lambda: not isinstance(resolver.obtain(OpRequest(OPS[0], "cuda")), Miss)

    def publish(root, turn):
        binary = str(turn).encode()
        artifact = artifacts.make_artifact(OPS[turn % 2], binary=binary, stack=stack(0))
        record, file = artifacts.make_wheel(scratch / "made", artifact, binary)
        return partial(Publisher(artifacts.open_cache(root)).publish, record, file)

    yield compare("the lookups of `status`", status, roots)
    yield compare("an empty node's lookup and fetch", load, roots)
    yield compare("one publish", publish, roots)


def maintenance(root):
    victim = artifacts.open_cache(root).index(stack(0).key, OPS[-1]).artifacts[0].id
    yield command_row(root, "`list --ops ONE`", ["list", "--ops", OPS[0]])
    yield command_row(root, "`revoke ID`", ["revoke", victim])
    yield home_page_row(root)
    yield command_row(root, "`copy` with nothing new", ["copy", root, root])
    yield command_row(root, "`verify --ops ONE`", ["verify", "--ops", OPS[0]])


def whole_listings(root):
    """These take over a minute together, so they run two at a time."""
    commands = {
        "`gc --json`, a dry run that chooses all": ["gc", "--max-size", "0", "--json"],
        "`list --json`": ["list", "--json"],
        "`list`": ["list"],
    }
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(partial(command_row, root), commands, commands.values())


def command_row(root, label, words):
    """CPU time stands for the time taken, since it holds on a busy machine too."""
    variables = os.environ | {"DSPREBUILD_CACHE": str(root)}
    with subprocess.Popen([*DSPREBUILD, *words], env=variables, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, label
    cpu, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    return Row(f"{label}, {LARGE:,} artifacts", "", f"{cpu:.1f} s of CPU, {megabytes:.0f} MB")


def home_page_row(root):
    def cpu():
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    with running_server(root) as server:
        costs = []
        for query in ("", "?start=500", "?q=nothing"):
            before = cpu()
            requests.get(f"{server.url}/{query}", timeout=600).raise_for_status()
            costs.append(cpu() - before)
    return Row(f"server: home page, {LARGE:,} artifacts", "", f"{max(costs):.2f} s of CPU")


def compare(work, prepare, roots):
    """The caches take turns, so that a busy machine slows all alike. `prepare` returns the action that is timed."""
    times = {size: [] for size in roots}
    for turn in range(ROUNDS):
        for size in sorted(roots, reverse=bool(turn % 2)):
            action, started = prepare(roots[size], turn), time.perf_counter()
            assert action(), work
            times[size].append(time.perf_counter() - started)
    small, medium, large = (statistics.median(times[size]) for size in (SMALL, MEDIUM, LARGE))
    return Row(
        work=f"{work} in a directory cache of {LARGE:,} artifacts",
        peer=f"a cache of {MEDIUM:,}",
        ours=f"{large * 1000:.2f} ms",
        theirs=f"{medium * 1000:.2f} ms",
        result=f"{large / medium:.2f}× as long, and {large / small:.2f}× as long as with {SMALL}",
    )


def stack(number):
    return artifacts.STACK._replace(torch_build=f"{number:016x}")


def fill(root, size):
    """Every file of a cache, written in bulk. Only the first op's wheels are real, since no step opens the others."""
    numbers = range(size // (len(OPS) * len(ARCHS)))
    names = dump_names(stack(number).key for number in numbers)
    write(root, {layout.MARKER: document.dump(), layout.STACKS_INDEX: names})
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(fill_environment, root), numbers, chunksize=10))
    return root


def fill_environment(root, number):
    files = {layout.ops_index(stack(number).key): dump_names(OPS)}
    templates = [artifacts.make_artifact(OPS[0], arch=arch, stack=stack(number)) for arch in ARCHS]
    real = []
    for template in templates:
        record, file = artifacts.make_wheel(root.parent / "made", of_real_size(template, OPS[0]))
        files |= {
            layout.wheel(record.wheel): file.read_bytes(),
            layout.wheel_metadata(record.wheel): wheel_metadata(file),
        }
        real.append(record)
        file.unlink()
    for op in OPS[1:]:
        made = [of_real_size(template, op) for template in templates]
        files |= files_of([Record(artifact, wheel_like(real[0].wheel, artifact)) for artifact in made])
    write(root, files_of(real) | files)


def of_real_size(template, op):
    """With as many inputs and flags as make a manifest of 3 kB. It is put together without parsing, for speed."""
    manifest, signed = template.manifest, template.signed
    inputs = signed["identity"]["inputs"] | INPUTS
    signed = signed | {
        "identity": signed["identity"] | {"op": op, "inputs": inputs},
        "provenance": signed["provenance"] | {"flags": FLAGS},
        "files": {f"{op}.so": signed["files"][manifest.main_file]},
    }
    manifest = manifest._replace(identity=manifest.identity._replace(op=op))
    return Artifact(v1.artifact_id(signed, {}), manifest, {}, signed)


def write(root, files):
    for folder in {os.path.dirname(path) for path in files}:
        try:
            os.mkdir(f"{root}/{folder}")
        except OSError:
            os.makedirs(f"{root}/{folder}", exist_ok=True)
    for path, data in files.items():
        file = os.open(f"{root}/{path}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        os.ftruncate(file, 1) if data is HOLE else os.write(file, data)
        os.close(file)


def wheel_like(template, artifact):
    content = Content(artifact.id.ljust(64, "0"), 1)
    return template._replace(filename=v1.wheel_filename(artifact.signed, artifact.id), content=content)


def files_of(records):
    """For the builds of one op in one environment. Each record is encoded once, for its manifest and the index."""
    files, entries = {}, []
    for artifact, wheel in sorted(records, key=lambda record: record.artifact.id):
        entries.append(document.canonical(Record(artifact, wheel).to_json()))
        files[layout.manifest(artifact)] = b'{"format":1,%b\n' % entries[-1][1:]
        files[layout.page(wheel.project)] = project_page([wheel])
        path = layout.wheel(wheel)
        files[path] = files[path + layout.METADATA_SUFFIX] = HOLE
    index = OpIndex().dump().replace(b"[]", b"[%b]" % b",".join(entries), 1)
    return files | {layout.op_index(artifact.stack.key, artifact.op): index}
