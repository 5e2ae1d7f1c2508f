"""Arm's CPU levels, its place in caches and fleets, and recipes for it. tests/matrix builds and runs its ops."""

import sys

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import lab
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.targets import choose_targets
from dsprebuild.builder.toolchain import ToolchainChooser
from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.cache.pins import index_url
from dsprebuild.cli.maintenance import verify
from dsprebuild.cli.scope import Scope
from dsprebuild.errors import BuildError, UsageError
from dsprebuild.fix.plan import make_plan
from dsprebuild.fleet import matrix
from dsprebuild.fleet.file import read_fleet
from dsprebuild.machines import MACHINES
from dsprebuild.model.cpu import features_of, level_name, level_of, parse_levels, required_level, runs_on
from dsprebuild.model.manifest import Artifact
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.recipe import Recipe, Source
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.model.selection import OpRequest, select
from dsprebuild.node.facts import Description, Node
from dsprebuild.node.finding import find_environment
from dsprebuild.providers.deepspeed import recipes
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from dsprebuild.providers.sources import why_for_other_machine
from dsprebuild.versions import parse_version
from support.artifacts import STACK, make_artifact, open_cache, publish, settings, stand_in_environment
from support.processes import run

ARM = STACK._replace(machine="aarch64")
NEON, SVE, SVE128, SVE256 = parse_levels("neon,sve,sve128,sve256")
LEVELS = st.sampled_from([level.number for machine in MACHINES.values() for level in machine.levels])


@pytest.fixture
def arm(tmp_path):
    return stand_in_environment(tmp_path / "arm", ARM)


@pytest.mark.parametrize(
    ("features", "bits", "name"),
    [("", 0, "neon"), ("asimd fp", 0, "neon"), ("asimd fp sve", 256, "sve256"), ("asimd fp sve", 1024, "sve")],
)
def test_a_cpus_level_follows_from_its_features_and_vectors(features, bits, name):
    assert level_name(level_of(set(features.split()), "aarch64", bits)) == name


@given(LEVELS, LEVELS)
def test_code_runs_only_where_its_features_and_its_vector_length_are(needed, level):
    assume(runs_on(needed, level))
    assert features_of(needed) <= features_of(level) and (needed >= NEON) == (level >= NEON)
    assert needed < SVE128 or needed == level


@pytest.mark.parametrize(
    ("needed", "level"), [(1, 4), (3, 3), (NEON, NEON), (NEON, SVE128), (SVE, SVE256), (SVE256, SVE256)]
)
def test_code_runs_on_its_own_level_and_on_those_that_include_it(needed, level):
    assert runs_on(needed, level)


@pytest.mark.parametrize(
    ("built", "node", "chosen"),
    [
        ([NEON, SVE], NEON, NEON),
        ([NEON, SVE], SVE256, SVE),
        ([NEON, SVE128, SVE256], SVE128, SVE128),
        ([NEON, SVE128], SVE256, NEON),
        ([SVE, SVE256], NEON, None),
    ],
)
def test_a_node_takes_the_fastest_that_fits(arm, built, node, chosen):
    artifacts = [Artifact.parse(make_artifact(cpu=level, stack=ARM).to_json()) for level in built]
    choice = select(OpRequest("fused_adam", "cuda"), Node(arm, described=Description((), node)), artifacts).choice
    assert (choice and choice.manifest.requirements.cpu_level) == chosen


def test_only_a_flag_fixes_the_vectors_length():
    assert required_level(SVE256, ["-O3"]) == SVE
    assert required_level(SVE, ["-msve-vector-bits=128"]) == SVE128
    assert required_level(3, ["-O3"]) == 3


@pytest.mark.parametrize(("level", "march"), [(NEON, "armv8-a"), (SVE256, "armv8.2-a+sve")])
def test_every_native_flag_is_replaced(level, march):
    given = ["-std=c++17", "-march=native", "-mcpu=native", "-mtune=native"]
    assert set(recipes.for_compiling(given, given, level, reads_bf16=False)) == {
        f"-march={march}",
        "-mtune=generic",
        "-std=c++17",
    }


def test_the_defaults_are_neon_and_sve_and_graces_gpus_have_names(arm):
    targets = choose_targets(arm, "cuda", (), parse_archs("GH200, NVIDIA GB200"), mixed=False)
    assert set(map(str, targets)) == {f"GPU {gpu} on {cpu}" for gpu in ("9.0", "10.0") for cpu in ("neon", "sve")}


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [("#include <immintrin.h>\n", True), ("#if defined(X)\n#include <immintrin.h>\n#endif\n#include <a.h>", False)],
)
def test_a_source_for_x86_alone_is_named_as_such(tmp_path, text, is_refused):
    (tmp_path / "op.cpp").write_text(f"#ifdef A\n#endif\n{text}")
    sources = [Source("op.cpp", ("op.cpp",), frozenset(), False)]
    reason = why_for_other_machine(tmp_path, sources, MACHINES["aarch64"])
    assert (reason and reason.rpartition(": ")[2]) == ("op.cpp includes immintrin.h" if is_refused else None)
    assert not why_for_other_machine(tmp_path, sources, MACHINES["x86_64"])


@pytest.mark.parametrize(
    ("name", "accelerator", "archs"),
    [
        ("cpu", "cpu", ""),
        ("cu124", "cuda", "9.0"),
        pytest.param("cu130", "cuda", "9.0", marks=pytest.mark.matrix),
        pytest.param("cu132", "cuda", "9.0", marks=pytest.mark.matrix),
    ],
)
def test_a_torch_that_is_only_read_gives_the_recipes_of_one_that_runs(name, accelerator, archs, monkeypatch):
    environment, target = (
        find_environment(str(lab.environment(name))),
        Target(3, (archs and parse_archs(archs)) or ()),
    )
    request = BuildRequest(OpChoice.of("cpu_adam", "fused_adam", "async_io"), (target,), accelerator)
    cuda = parse_version(environment.cuda)
    running = recipes.capture(DeepSpeed(environment), request, cuda).recipes
    assert isinstance(running["fused_adam"][target], Recipe)
    monkeypatch.setattr(recipes, "HOST", "another")
    assert recipes.capture(DeepSpeed(environment), request, cuda).recipes == running


def test_without_a_cross_compiler_the_package_to_install_is_named(arm, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    conda = Conda(settings(build_dir=tmp_path / "build", conda_channel=(tmp_path / "empty").as_uri()))
    for toolchain in ("auto", "system"):
        with pytest.raises(BuildError, match=r"the package g\+\+-aarch64-linux-gnu"):
            ToolchainChooser(arm, BuildRequest(toolchain=toolchain), conda).compiler(None)


def test_fix_sends_an_arm_environment_to_an_arm_node(arm, tmp_path):
    request = BuildRequest(OpChoice.of("cpu_adam"), (Target(NEON),), "cpu")
    with pytest.raises(UsageError, match=r"(?s)aarch64 node.*dsprebuild build --ops cpu_adam --cpu neon"):
        make_plan(arm, settings(cache=tmp_path / "cache"), request, request)


def test_verify_does_not_pass_ops_that_it_cannot_load_here(arm):
    with pytest.raises(UsageError, match="for aarch64"):
        verify._run_ops(Scope(arm, settings(), "cpu", None, (), (), False), as_json=False)


@pytest.mark.parametrize("machine", MACHINES)
def test_one_cache_holds_both_machines_and_pip_takes_only_its_own(tmp_path, machine):
    cache = open_cache(tmp_path / "cache")
    wheels = {each.machine: publish(cache, tmp_path, stack=each).wheel for each in (STACK, ARM)}
    target = [
        "--platform",
        f"manylinux_2_17_{machine}",
        "--python-version",
        "3.11",
        "--no-deps",
        "--dest",
        tmp_path / "to",
    ]
    download = [sys.executable, "-m", "pip", "--isolated", "download", "--index-url", index_url(cache), *target]
    for name, wheel in wheels.items():
        run(*download, wheel.pin, status=int(name != machine), variables={"PIP_CONFIG_FILE": "/dev/null"})
    assert [file.name for file in (tmp_path / "to").iterdir()] == [wheels[machine].filename]


FLEET = """
[environments.x86]
python = "x86/bin/python"
[environments.arm]
python = "arm/bin/python"
[nodes.a100]
cpu = "v3"
arch = "A100"
[nodes.gh200]
machine = "ARM64"
cpu = "sve"
arch = "GH200"
"""


def test_a_fleet_pairs_each_environment_with_the_nodes_of_its_machine(arm, tmp_path, monkeypatch):
    found = {"x86": stand_in_environment(tmp_path / "x86"), "arm": arm}
    monkeypatch.setattr(matrix, "find_environment", lambda python: found[python.split("/")[-3]])
    (tmp_path / "fleet.toml").write_text(FLEET)
    cells, gaps = matrix.lay_out(read_fleet(tmp_path / "fleet.toml"), None, may_install=False)
    assert ([(cell.name, cell.node.name) for cell in cells], gaps) == ([("x86", "a100"), ("arm", "gh200")], [])

    publish(open_cache(tmp_path / "cache"), tmp_path, "cpu_adam", cpu=NEON, stack=ARM)
    assert [[each.op for each in matrix.coverage_of(cell) if each.artifact] for cell in cells] == [[], ["cpu_adam"]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('cpu = "sve"', 'cpu = "v3"', "'cpu' .* x86_64"),
        ("ARM64", "riscv", "of machine"),
        ('python = "x86/bin/python"', 'python = "p"\nmachine = "aarch64"\nnodes = ["a100"]', "none of its nodes"),
    ],
)
def test_a_fleet_that_contradicts_itself_is_refused(tmp_path, old, new, message):
    (tmp_path / "fleet.toml").write_text(FLEET.replace(old, new))
    with pytest.raises(UsageError, match=message):
        read_fleet(tmp_path / "fleet.toml")
