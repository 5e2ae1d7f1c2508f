"""A cache of 10,000 artifacts beside one of 100: neither a node nor a publisher should feel the difference."""

import statistics
import sys
import time
from pathlib import Path

import lab
from benchmarks.row import Row
from dsprebuild.cache import layout
from dsprebuild.cache.index import OpIndex, dump_names, project_page
from dsprebuild.cache.publisher import Publisher
from dsprebuild.model import document
from dsprebuild.model.gpu import parse_archs
from dsprebuild.model.selection import Want
from dsprebuild.model.wheel import Record, wheel_filename
from dsprebuild.node.facts import Description, Node
from dsprebuild.node.supply import Supply

sys.path.append(str(lab.CHECKOUT / "tests"))
from support import artifacts

SMALL, LARGE = 100, 10_000
OPS = ("async_io", "cpu_adam", "fused_adam", "pin_memory", "quantizer")
ARCHS = ("7.0", "7.5", "8.0", "9.0")
ROUNDS = 60
LIMIT = 1.5


def measure(scratch: Path) -> list[Row]:
    roots = [fill(scratch / f"cache-{size}", size) for size in (LARGE, SMALL)]
    installation = artifacts.make_installation(scratch / "env", environment(0))
    node = Node(installation, described=Description(parse_archs("8.0")))

    def look_up(root, turn):
        supply = Supply(artifacts.settings(cache=root), node, print, stores=[])
        return seconds(lambda: supply.published(Want("fused_adam", "cuda")))

    def publish(root, turn):
        binary = str(turn).encode()
        artifact = artifacts.make_artifact(OPS[turn % len(OPS)], binary=binary, environment=environment(turn % 3))
        record, file = artifacts.make_wheel(scratch / "made", artifact, binary)
        return seconds(lambda: Publisher(artifacts.open_cache(root)).publish(record, file))

    return [compare("Lookup", look_up, roots), compare("One publish", publish, roots)]


def compare(work, action, roots):
    """The two take turns, so that a busy machine slows both alike."""
    times = {root: [] for root in roots}
    for turn in range(ROUNDS):
        for root in reversed(roots) if turn % 2 else roots:
            times[root].append(action(root, turn))
    large, small = map(statistics.median, times.values())
    return Row(
        work=f"{work} in a directory cache of {LARGE:,} artifacts",
        peer=f"a cache of {SMALL}",
        target=f"at most {LIMIT}× as long",
        ours=f"{large * 1000:.2f} ms",
        theirs=f"{small * 1000:.2f} ms",
        result=f"{large / small:.2f}× as long",
        met=large / small <= LIMIT,
    )


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def environment(number):
    return artifacts.ENVIRONMENT._replace(torch_build=f"{number:016x}")


def fill(root, size):
    """Every file of a cache, written in bulk. The wheels are empty, since neither measured step opens one."""
    environments = [environment(number) for number in range(size // (len(OPS) * len(ARCHS)))]
    files = {layout.MARKER: document.dump(), layout.ENVIRONMENTS_INDEX: dump_names(each.key for each in environments)}
    template, _ = artifacts.make_wheel(root.parent / "made", artifacts.make_artifact())
    for each in environments:
        files[layout.ops_index(each.key)] = dump_names(OPS)
        for op in OPS:
            made = [artifacts.make_artifact(op, arch=arch, environment=each) for arch in ARCHS]
            files |= files_of([Record(artifact, wheel_like(template.wheel, artifact)) for artifact in made])
    for path, data in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    return root


def wheel_like(template, artifact):
    content = template.content._replace(sha256=artifact.id.ljust(64, "0"))
    return template._replace(filename=wheel_filename(artifact), content=content)


def files_of(records):
    """For the builds of one op in one environment."""
    first = records[0].artifact
    files = {layout.op_index(first.environment.key, first.op): OpIndex(tuple(records)).dump()}
    for record in records:
        files[layout.manifest(record.artifact)] = document.dump(**record.to_json())
        files[layout.page(record.wheel.project)] = project_page([record.wheel])
        files[layout.wheel(record.wheel)] = files[layout.wheel_metadata(record.wheel)] = b""
    return files
