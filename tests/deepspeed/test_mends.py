"""DeepSpeed's known defects: they are mended in new builds, and count against the builds that still have them."""

import re
import sys
import zipfile

import pytest

import lab
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.plan import Planner
from dsprebuild.cache.index import OpIndex
from dsprebuild.cache.pins import best_of_each_project
from dsprebuild.cache.publisher import Publisher
from dsprebuild.fix.plan import make_plan
from dsprebuild.lookups import look_up
from dsprebuild.misses.explain import explain
from dsprebuild.model.manifest import Artifact
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.model.selection import Obstacle, OpRequest, select
from dsprebuild.node.facts import Description, Node
from dsprebuild.node.hashing import content_of
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from dsprebuild.resolver.resolver import Resolver
from dsprebuild.resolver.stores import writable_store
from support import toy
from support.artifacts import make_artifact, make_wheel, open_cache, settings, stand_in_environment
from support.misses import obstacles
from support.processes import dsprebuild, dsprebuild_json, run
from support.scripts import BUILDERS_ONLY

LION, ADAGRAD, FUSED, ADAM = (
    "includes/cpu_lion.h",
    "adagrad/cpu_adagrad.cpp",
    "cpu/adam/fused_adam.cpp",
    "adam/cpu_adam_impl.cpp",
)
MENDED = ("audited", "mended: non-contiguous tensors", "loaded")
REQUEST = OpRequest("cpu_adam", "cuda")


class Site:
    """A cache and a node, for stand-in builds whose one source has the name of a file of DeepSpeed's."""

    def __init__(self, folder):
        self.folder, self.cache = folder, open_cache(folder / "cache")
        self.environment = stand_in_environment(folder / "env")
        self.node = Node(self.environment, (), Description((), 4))
        self.settings = settings(**{name: folder / name for name in ("cache", "store", "site_store")})
        Publisher(self.cache).prepare()

    def build(self, file, cpu=3, **provenance):
        source = self.environment.roots["deepspeed"] / "ops/csrc" / file
        source.parent.mkdir(parents=True, exist_ok=True)
        source.touch()
        manifest = make_artifact(REQUEST.op, cpu=cpu, **provenance).manifest
        identity = manifest.identity._replace(inputs={f"ops/csrc/{file}": content_of(b"").sha256})
        return make_wheel(self.folder, Artifact.of(manifest._replace(identity=identity)))

    def publish(self, file, **traits):
        record, wheel = self.build(file, **traits)
        Publisher(self.cache).publish(record, wheel)
        return record

    def install(self, file):
        record, wheel = self.build(file)
        zipfile.ZipFile(wheel).extractall(self.environment.path[0])
        return record

    def job(self):
        return Resolver(self.settings, self.node)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.parametrize(
    ("file", "version", "checks", "is_loaded"),
    [
        (LION, "0.11.0", (), False),
        (LION, "0.19.7", ("mended: Lion's step size",), True),
        (LION, "0.19.8", (), True),
        (ADAGRAD, "0.19.7", ("mended: non-contiguous tensors",), False),
        (ADAGRAD, "0.19.8+1a2b3c4", (), False),
        (ADAGRAD, "unknown", (), False),
        (ADAGRAD, "unknown", ("free of: weight decay",), True),
        (FUSED, "0.19.5", (), False),
        (FUSED, "0.19.6", (), True),
        (ADAM, "0.15.4", (), True),
    ],
)
def test_a_build_that_is_wrong_on_ordinary_input_is_rejected(site, file, version, checks, is_loaded):
    record, _ = site.build(file, version=version, checks=checks)
    rejections = select(REQUEST, site.node, [record.artifact]).rejections
    assert [each.obstacle for each in rejections] == ([] if is_loaded else [Obstacle.WRONG])


@pytest.mark.parametrize("place", ["cache", "store", "wheel"])
def test_a_wrong_build_is_not_loaded_from_anywhere(site, place):
    record = site.install(LION) if place == "wheel" else site.publish(LION)
    if place == "store":
        writable_store(site.settings).add(site.cache, record)
    miss = site.job().obtain(REQUEST)
    assert set(obstacles(miss)) == {Obstacle.WRONG}
    advice = explain(site.job(), miss)
    assert advice.is_curable
    assert advice.reason.endswith(
        "an earlier dsprebuild built it with a defect of DeepSpeed's that gives wrong steps (Lion's step size)"
    )


def test_a_wrong_build_is_still_listed_verified_and_copied(site, tmp_path):
    record = site.publish(LION)
    dsprebuild("verify")
    dsprebuild("copy", tmp_path / "cache", tmp_path / "mirror")
    [listed] = dsprebuild_json("list", "--cache", tmp_path / "mirror")["artifacts"]
    assert listed["id"] == record.artifact.id
    assert "Lion's step size" in listed["proof"] and listed["proof"].endswith("never loaded")
    assert listed["proof"] in dsprebuild("list").stdout


def test_a_mended_build_beats_a_faster_or_later_one(site):
    mended, faster, later = (
        site.publish(ADAM, checks=MENDED),
        site.publish(ADAM, cpu=4),
        site.publish(ADAM, generation=5),
    )
    assert select(REQUEST, site.node, [each.artifact for each in (faster, mended, later)]).choice == mended.artifact
    assert best_of_each_project([mended, later]) == best_of_each_project([later, mended]) == [mended]


@pytest.mark.parametrize(("checks", "counts"), [((), False), (MENDED, True)])
def test_only_a_mended_build_counts_as_built(site, checks, counts):
    index = OpIndex((site.publish(ADAM, checks=checks),))
    request = BuildRequest(OpChoice((REQUEST.op,)), (Target(3),), "cuda")
    assert bool(Planner(request, DeepSpeed(site.environment), site.node, lambda op: index).without_recipes()) == counts


def test_fix_replaces_an_installed_build_that_lacks_a_mend(site):
    site.install(ADAM)
    request = BuildRequest(OpChoice((REQUEST.op,)), (Target(3, parse_archs("8.0")),), "cuda")
    assert make_plan(site.environment, site.settings, request, request).to_build == [REQUEST.op]
    mended = site.publish(ADAM, checks=MENDED)
    plan = make_plan(site.environment, site.settings, request, request)
    assert (plan.to_build, plan.to_take) == ([], [mended])


def test_a_node_with_an_unmended_build_is_warm_until_a_fetch_replaces_it(site):
    old, mended, job = site.install(ADAM), site.publish(ADAM, checks=MENDED), site.job()
    assert job.obtain(REQUEST).artifact == look_up(job, "cuda", [REQUEST.op])[0].artifact == old.artifact
    assert "cache" not in vars(job) and not (site.folder / "store").exists()
    assert site.job().fetch(REQUEST).artifact == site.job().obtain(REQUEST).artifact == mended.artifact


def planned(prefix, ops, **options):
    target = ["--arch", "8.0", "--cpu", "v3", "--ops", ops, "--dry-run"]
    return dsprebuild("build", "--python", prefix, *target, **options)


def test_the_plan_names_the_mends_of_a_real_release():
    ops = "async_io,cpu_adagrad,cpu_adam,cpu_lion,fused_adam,fused_lamb,fused_lion"
    rows = planned(lab.environment("cu124"), ops).stdout.splitlines()
    assert {row.split()[0]: re.findall(r"mend: ([^;]+)", row) for row in rows} == {
        "async_io": ["failed I/O stops the job"],
        "cpu_adagrad": ["weight decay", "non-contiguous tensors"],
        "cpu_adam": ["non-contiguous tensors"],
        "cpu_lion": ["Lion's step size", "non-contiguous tensors"],
        "fused_adam": ["2^31 elements"],
        "fused_lamb": [],
        "fused_lion": ["2^31 elements are refused"],
    }


@pytest.mark.parametrize(
    ("value", "label"), [pytest.param("-0.0f", "free of", marks=pytest.mark.matrix), ("-0.f", "edited, so not mended")]
)
def test_a_fork_without_the_faulty_text_is_built_as_it_is_and_loaded(toy_env, value, label):
    package = lab.site_packages(toy_env) / "deepspeed"
    record = package / "git_version_info_installed.py"
    record.write_text(record.read_text().replace("0.20.3", "0.19.7"))
    (package / "ops/csrc" / LION).write_text(f"constexpr float neg1 = {value};\n")
    toy.header(toy_env).write_text('#include "cpu_lion.h"\n#define ANSWER int(neg1 + 7)\n')
    build = ["build", "--python", toy_env, "--ops", toy.OP, "--cpu", "v3"]
    dsprebuild(*build)
    assert f"{label}: Lion's step size" in dsprebuild_json("list")["artifacts"][0]["checks"]
    assert run(toy_env / "bin/python", "-c", f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer)").stdout == "7\n"
    assert dsprebuild_json(*build)["planned"] == []


def test_a_rebuild_compiles_a_mended_copy_and_reuses_nothing_of_the_unmended(toy_env):
    package = lab.site_packages(toy_env) / "deepspeed"
    record = package / "git_version_info_installed.py"
    record.write_text(record.read_text().replace("0.20.3", "0.19.7"))
    (header := package / "ops/csrc" / LION).write_text(defective := "constexpr float neg1 = -1.0f;\n")
    toy.header(toy_env).write_text('#include "cpu_lion.h"\n#define ANSWER int(neg1)\n')
    build = ["build", "--python", toy_env, "--ops", toy.OP, "--cpu", "v3"]
    without_table = "import runpy; from dsprebuild.model import defects; defects.DEFECTS = ()"
    run(sys.executable, "-c", f"{without_table}; runpy.run_module('dsprebuild', run_name='__main__')", *build)
    dsprebuild("status", "--python", toy_env, status=1)

    dsprebuild(*build)
    assert run(toy_env / "bin/python", "-c", f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer)").stdout == "0\n"
    assert header.read_text() == defective
    assert "mended: Lion's step size" in dsprebuild("list").stdout
    assert dsprebuild_json(*build)["planned"] == []
