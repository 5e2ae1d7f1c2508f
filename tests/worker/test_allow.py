"""`worker --allow`. The real uv installs small stand-ins for torch and DeepSpeed from a local index."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dsprebuild.builder.build_folder import BuildFolder
from dsprebuild.errors import UsageError
from dsprebuild.misses.progress import last_queued, progress_of, why_passed_over
from dsprebuild.misses.report import MissReport
from dsprebuild.misses.reporting import sources_of
from dsprebuild.model.cpu import level_name, parse_levels
from dsprebuild.node.environment import environment_of
from dsprebuild.node.facts import Node
from dsprebuild.providers.catalog import provider_of
from dsprebuild.worker import unlisted
from dsprebuild.worker.allowed import read_allowed
from released import stand_in
from support.artifacts import STACK
from support.index import add_wheel, use_index
from support.misses import make_report
from support.processes import DSPREBUILD, dsprebuild, run
from support.pure import needs

RANGES = 'version = 1\ntorch = ">=2.0,<2.7"\ndeepspeed = ">=0.14,!=0.16.3"\n'
MEGABYTE = 10**6


def torch_files(version="2.5.1", build=b"wheel"):
    libraries = {f"torch/lib/{name}": stand_in.library(build.ljust(20)) for name in stand_in.LIBRARIES}
    return {**libraries, "torch/__init__.py": "", "torch/version.py": f"__version__ = '{version}'\ncuda = '12.4'\n"}


def deepspeed_files(version):
    files = {path: text for path, text in stand_in.FILES.items() if path.startswith("deepspeed/")}
    record = f"version='{version}'"
    return files | {"deepspeed/git_version_info_installed.py": record, "deepspeed/big": record.ljust(MEGABYTE)}


class Cluster:
    """A site whose index has a torch and three DeepSpeeds. `installs` lists what uv was asked for."""

    def __init__(self, site, index):
        self.site, self.index, self.installs = site, index, []
        self.allow, self.made = site.folder / "allow.toml", site.folder / "build/allowed"
        self.allow.write_text(RANGES)
        add_wheel(index, "torch", "2.5.1", torch_files())
        for version in ("0.16.0", "0.16.1", "0.16.2"):
            add_wheel(index, "deepspeed", version, deepspeed_files(version))

    def user(self, version="0.16.0", changes=()):
        """Return a user's own environment."""
        folder = self.site.folder / os.urandom(4).hex()
        for path, data in (torch_files() | deepspeed_files(version) | dict(changes)).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data if isinstance(data, bytes) else data.encode())
        suffix = f".cpython-3{sys.version_info.minor}-x86_64-linux-gnu.so"
        packages = {"torch": folder / "torch", "deepspeed": folder / "deepspeed", "triton": None}
        return environment_of("python", folder, folder, [folder], suffix, packages, [])

    def miss(self, version="0.16.0", changes=(), **fields):
        provider = provider_of(environment := self.user(version, changes), "fused_adam")
        sources = sources_of(provider, Node(environment))
        return self.site.report(**{"stack": provider.stack, "version": version, "sources": sources} | fields)

    def drain(self):
        """Each call starts a new worker. Return the releases that it built for."""
        return [result.task.report.version for result in self.site.drain(allow=self.allow) if not result.error]

    def reason(self, report):
        return why_passed_over(self.site.cache.storage, report).reason

    def kept(self):
        found = self.made.glob("*/environments/*/lib/*/site-packages/deepspeed-*")
        return sorted(each.stem.partition("-")[2] for each in found)


@pytest.fixture
def cluster(site, monkeypatch):
    def install(requirements, *more, **options):
        cluster.installs.append(requirements.wanted)
        return real(requirements, *more, **options)

    cluster, real = Cluster(site, use_index(site.folder / "index", monkeypatch)), unlisted.install_described
    monkeypatch.setattr(unlisted, "install_described", install)
    monkeypatch.setenv("UV_CACHE_DIR", str(site.folder / "uvs-own"))
    return cluster


def test_a_waiting_rank_gets_its_op_and_the_rest_of_the_training_set_from_one_environment(site, cluster):
    needs("uv")  # A pure run would stop at it, and leave the rank waiting.
    with ThreadPoolExecutor() as pool:
        rank = pool.submit(site.wait, environment=(user := cluster.user()))
        site.until_reported()
        assert cluster.drain() == ["0.16.0"] * 4
        assert rank.result().artifact.stack == user.stack("deepspeed")
    cluster.miss(op="quantizer")
    assert cluster.drain() == ["0.16.0"]
    assert cluster.installs == [("torch===2.5.1", "deepspeed===0.16.0")]
    assert not (site.folder / "uvs-own").exists()


@pytest.mark.parametrize(("build", "installs"), [(b"labelled", 1), (b"wheel", 2)])
def test_of_two_torches_with_one_version_the_jobs_is_taken(site, cluster, build, installs):
    """PyPI's has no label in its name."""
    add_wheel(cluster.index, "torch", "2.5.1", torch_files("2.5.1+cu124"))
    add_wheel(cluster.index, "torch", "2.5.1+cu124", torch_files("2.5.1+cu124", b"labelled"))
    report = cluster.miss(changes=torch_files("2.5.1+cu124", build))
    assert cluster.drain() == ["0.16.0"] and len(cluster.installs) == installs
    assert [each.stack for each in progress_of(site.cache, report).artifacts] == [report.stack]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        (torch_files(build=b"conda"), "another build"),
        ({"deepspeed/ops/csrc/op.cpp": "// edited"}, "other sources"),
        ({"deepspeed/ops/op_builder/builder.py": "# edited"}, "other sources"),
        ({"deepspeed/inference/v2/kernels/new.cu": ""}, "other sources"),
    ],
)
def test_nothing_is_built_for_another_identity_and_the_release_is_still_served(site, cluster, changes, why):
    report = cluster.miss(changes=changes)
    assert cluster.drain() == site.builds == [] and why in cluster.reason(report)
    cluster.miss(changes={"deepspeed/runtime/engine.py": "# no op's input", "deepspeed/ops/csrc/op.cpp~": ""})
    assert cluster.drain() == ["0.16.0"] and len(cluster.installs) == 1


def test_reports_of_other_builds_or_ops_do_not_bring_a_removed_environment_back(cluster):
    cluster.miss(op="triton_helper")
    assert cluster.drain() == []
    shutil.rmtree(next(cluster.made.glob("*/environments")).parent)
    for number in range(5):
        cluster.miss(changes=torch_files(build=b"%d" % number), sources=str(number))
    assert cluster.drain() == [] and len(cluster.installs) == 1


def test_a_failed_install_is_repeated_only_for_a_new_miss_after_a_pause(cluster, monkeypatch, capsys):
    monkeypatch.setattr(unlisted, "_PAUSE_AFTER_FAILURE", 0)
    report = cluster.miss("0.17.0")
    assert cluster.drain() == cluster.kept() == [] and "could not install" in cluster.reason(report)
    assert "uv failed" in capsys.readouterr().err and str(cluster.index) not in cluster.reason(report)
    assert cluster.drain() == [] and len(cluster.installs) == 1
    monkeypatch.setattr(unlisted, "_PAUSE_AFTER_FAILURE", 600)
    cluster.miss("0.17.0")
    assert cluster.drain() == [] and len(cluster.installs) == 2
    cluster.miss("0.17.0", op="cpu_adam")
    assert cluster.drain() == [] and len(cluster.installs) == 2


def test_the_environments_stay_within_max_size_and_the_least_recently_used_goes(cluster):
    cluster.allow.write_text(f'{RANGES}max_size = "2.5MB"')
    for version in ("0.16.0", "0.16.1", "0.16.2"):
        cluster.miss(version)
        assert cluster.drain() == [version]
    assert cluster.kept() == ["0.16.1", "0.16.2"]
    cluster.miss("0.16.1", op="cpu_adam"), cluster.miss("0.16.0", op="cpu_adam")
    assert cluster.drain() == ["0.16.1", "0.16.0"] and cluster.kept() == ["0.16.0", "0.16.1"]
    files = [Path(parent, name).lstat() for parent, _, names in os.walk(cluster.made) for name in names]
    assert sum({file.st_ino: file.st_size for file in files}.values()) <= 2.5 * MEGABYTE


def test_the_toolchains_count_toward_max_size(cluster):
    cluster.allow.write_text(f'{RANGES}max_size = "2.5MB"')
    cluster.miss("0.16.0")
    cluster.drain()
    (cluster.made.with_name("toolchains") / "compiler").write_bytes(bytes(MEGABYTE))
    cluster.miss("0.16.1")
    assert cluster.drain() == cluster.kept() == ["0.16.1"]


def test_an_environment_in_which_another_worker_is_building_stays(cluster):
    cluster.allow.write_text(f'{RANGES}max_size = "1.5MB"')
    cluster.miss("0.16.0")
    cluster.drain()
    with BuildFolder(next(cluster.made.glob("*/environments")).parent, STACK).occupied():
        cluster.miss("0.16.1")
        assert (cluster.drain(), cluster.kept()) == (["0.16.1"], ["0.16.0", "0.16.1"])


def test_an_install_that_fills_the_disk_gives_its_room_back(site, cluster):
    cluster.made.mkdir(parents=True)
    small = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent", "--size", 2**19, "--tmpfs", cluster.made]
    report, then_list = cluster.miss(), ["sh", "-c", '"$@" >&2; ls -A "$0"', cluster.made]
    worker = [*DSPREBUILD, "worker", "--once", "--allow", cluster.allow, "--cache", site.cache]
    left = run(*small, *then_list, *worker, variables={"DSPREBUILD_BUILD_DIR": cluster.made.parent}).stdout.split()
    assert "downloads" not in left and "could not install" in cluster.reason(report)


def test_an_environment_that_alone_is_over_max_size_is_not_kept(site, cluster):
    cluster.allow.write_text(f'{RANGES}max_size = "0.5MB"')
    report = cluster.miss()
    assert cluster.drain() == cluster.kept() == [] and "max_size is 500 kB" in cluster.reason(report)
    assert not list(cluster.made.rglob("big"))


def test_a_flood_of_versions_leaves_few_notes_and_comes_after_the_listed_environments(site, cluster, monkeypatch):
    def install(*_, **__):
        seen.append((len(site.builds), bool(last_queued(site.cache.storage, reports[-1]))))
        raise OSError("No space left on device")

    seen, reports = [], [cluster.miss(f"0.17.{number}", times=9 - number) for number in range(3)]
    monkeypatch.setattr(unlisted, "_MAX_NOTES", 2)
    monkeypatch.setattr(unlisted, "install_described", install)
    site.report()
    assert cluster.drain() == ["0.15.4"] and seen == [(1, True)] * 3
    assert sorted(each.suffix for each in cluster.made.iterdir()) == ["", ".json", ".json"]


def test_a_damaged_note_or_environment_is_made_again(cluster):
    for op, pattern in (
        ("fused_adam", "none"),
        ("cpu_adam", "*.json"),
        ("quantizer", "*/environments/*/lib/*/*/torch/version.py"),
    ):
        for file in cluster.made.glob(pattern):
            file.unlink()
            file.write_text("{")
        cluster.miss(op=op)
        assert cluster.drain() == ["0.16.0"]
    assert len(cluster.installs) == 3


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"version": "0.16.3"}, "not 0.16.3"),
        ({"torch": "2.7.0+cu124"}, "not 2.7.0"),
        ({"python": "cp37"}, "not 3.7"),
        ({"version": "0.16.0+1a2b3c4"}, "deepspeed is not a plain release"),
        ({"version": "0.16.00"}, "deepspeed is not a plain release"),
        ({"version": "0.16.0 --index-url /tmp"}, "deepspeed is not a plain release"),
        ({"torch": "2.5.1 @ file:///tmp/torch.whl"}, "torch is not a plain release"),
        ({"torch": "2.5.1+rocm6.2"}, "torch is not a plain release"),
        ({"torch": "2.6.0a0+df5bbc0.nv24.12"}, "torch is not a plain release"),
        ({"python": "cp313t"}, "python is not a plain release"),
        ({"provider": "triton", "op": "triton_helper"}, "only for DeepSpeed"),
        ({"machine": "aarch64", "cpu": level_name(*parse_levels("sve"))}, "only for DeepSpeed"),
        ({"sources": ""}, "Upgrade dsprebuild"),
        ({"gpus": ("12.0",)}, "CUDA"),
    ],
    ids=repr,
)
def test_what_the_file_does_not_allow_is_passed_over_before_any_install(site, cluster, fields, why):
    stack = STACK._replace(**{name: value for name, value in fields.items() if name in STACK._fields})
    others = {name: value for name, value in fields.items() if name not in STACK._fields}
    report = site.report(stack=stack, **{"version": "0.16.0", "sources": "0"} | others)
    assert cluster.drain() == cluster.installs == [] and why in cluster.reason(report)


_NEAR_VERSIONS = st.tuples(st.just("2.5.") | st.text("0123. -", max_size=5), st.text("01+cpu2 ;@/-\n*", max_size=7))


@given(_NEAR_VERSIONS.map("".join), _NEAR_VERSIONS.map("".join))
@example("2.5.1+cpu", "2.5.1")
def test_only_numbers_of_a_report_reach_the_installer(shared, torch, deepspeed):
    (file := shared / "allow.toml").write_text(RANGES)
    report = make_report(stack=STACK._replace(torch=torch), version=deepspeed, sources="0")
    try:
        candidates = read_allowed(file).candidates(report)
    except UsageError:
        candidates = []
    lines = [line for each in candidates for line in (*each.requirements.wanted, *each.requirements.index_options)]
    assert all(re.fullmatch(r"(torch|deepspeed)===[0-9.]+(\+cpu|\+cu[0-9]+)?", line) for line in lines)
    assert lines or (torch, deepspeed) != ("2.5.1+cpu", "2.5.1")


@pytest.mark.parametrize(
    ("torch", "deepspeed", "pins"),
    [("2.2.2", "0.15.4", ("numpy<2", "setuptools<70")), ("2.3.0", "0.14.3", ("numpy<2",)), ("2.3.0", "0.14.4", ())],
)
def test_old_releases_get_the_packages_that_they_can_import(tmp_path, torch, deepspeed, pins):
    (file := tmp_path / "allow.toml").write_text(RANGES)
    report = make_report(stack=STACK._replace(torch=torch), version=deepspeed, sources="0")
    assert [each.requirements.pins for each in read_allowed(file).candidates(report)] == [pins]


def test_a_report_keeps_its_sources_and_one_without_them_still_opens():
    report = make_report(sources="0123456789abcdef0123")
    assert MissReport.load(report.dump(), "").key == report.key != make_report().key
    assert MissReport.load(re.sub(rb',"sources":"\w+"', b"", report.dump()), "").key == make_report().key


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_file_is_read_as_people_save_it(tmp_path, encoding, ending):
    text = 'Torch = " >= 2.4, < 2.10 "\nDeepSpeed = "==0.16.*"\nMax-Size = "1.5 GiB"\n'
    (file := tmp_path / "allow.toml").write_bytes(text.replace("\n", ending).encode(encoding))
    ranges = {"python": ">=3.8", "torch": ">=2.4,<2.10", "deepspeed": "==0.16.*"}
    assert read_allowed(file) == (ranges, 1.5 * 2**30)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('torch = ">=2"', "'deepspeed' is missing"),
        (RANGES.replace("= 1", "= 2"), "has version 2"),
        (RANGES + 'triton = ">=3"', "unknown key 'triton'"),
        (RANGES + "python = 3.11", "'python' must be text"),
        (RANGES + f'python = ">={"3" * 5000}"', "at most 200 characters"),
        (RANGES + 'python = "3.11"', "'python' is not a range"),
        (RANGES + 'python = ","', "'python' is not a range"),
        (RANGES + 'max_size = "50"', "not a size with a unit"),
        (RANGES + 'max_size = "0GB"', "not a size with a unit"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_wrong_file_is_refused_with_its_name(tmp_path, text, message):
    (file := tmp_path / "allow.toml").write_text(text)
    with pytest.raises(UsageError, match=f"allow.toml.*{message}"):
        read_allowed(file)


def test_the_command_refuses_a_wrong_file_before_it_touches_the_cache(tmp_path):
    assert "Cannot read" in dsprebuild("worker", "--once", "--allow", tmp_path / "absent.toml", status=2).stderr
    assert not (tmp_path / "cache").exists()
