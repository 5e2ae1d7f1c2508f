from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.model.selection import Obstacle, OpRequest, select
from dsprebuild.node.hashing import content_of
from support.artifacts import SOURCE_TEXT, STACK, make_artifact

REQUEST = OpRequest("fused_adam", "cuda")


@dataclass
class Facts:
    archs: str = ""
    cpu_level: int = 4
    driver: tuple | None = (12, 4)
    source: bytes = SOURCE_TEXT
    untrusted: list = field(default_factory=list)

    def stack(self, provider):
        return STACK

    @property
    def gpus(self):
        return parse_archs(self.archs) if self.archs else ()

    def digest(self, provider, path):
        return content_of(self.source).sha256

    def symbol_version(self, family):
        return {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 25)}[family]

    def has_library(self, soname):
        return soname == "libc10.so"

    def torchs_soname(self, soname):
        return soname

    def distrust(self, artifact):
        return "it is not signed" if artifact in self.untrusted else None


@pytest.mark.parametrize(
    ("gpus", "built", "chosen"),
    [
        ("8.6", ["7.0;7.5;8.0"], "7.0;7.5;8.0"),
        ("8.6", ["8.0", "8.6", "8.9"], "8.6"),
        ("8.0", ["8.6"], None),
        ("9.0", ["8.0"], None),
        ("9.0", ["8.0+PTX"], "8.0+PTX"),
        ("8.9", ["8.0", "7.5+PTX"], "8.0"),
        ("9.0", ["9.0", "9.0a"], "9.0a"),
        ("10.3", ["10.0a+PTX"], None),
        ("7.5;8.0", ["7.5", "8.0"], None),
        ("7.5;8.0", ["8.0", "7.5;8.0"], "7.5;8.0"),
        ("", ["7.0", "8.0"], "8.0"),
    ],
)
def test_gpu_code(gpus, built, chosen):
    choice = select(REQUEST, Facts(gpus), [make_artifact(arch=arch) for arch in built]).choice
    assert choice == (chosen and make_artifact(arch=chosen))


@pytest.mark.parametrize(("level", "chosen"), [(4, 4), (3, 3), (2, None)])
def test_each_cpu_gets_the_best_level_that_it_runs(level, chosen):
    choice = select(REQUEST, Facts(cpu_level=level), [make_artifact(cpu=3), make_artifact(cpu=4)]).choice
    assert choice == (chosen and make_artifact(cpu=chosen))


def test_a_gpu_prefers_its_own_recipe_to_a_mixed_nodes():
    own, mixed = make_artifact(arch="8.0"), make_artifact(arch="7.5;8.0", mixed=True)
    assert select(REQUEST, Facts("8.0"), [mixed, own]).choice == own
    assert "lacks newer GPUs' features" in select(REQUEST, Facts("8.0"), [mixed]).rejections[0].reason
    assert select(REQUEST, Facts("7.5;8.6"), [mixed, own]).choice == mixed
    assert select(REQUEST, Facts("9.0"), [make_artifact(arch="7.5;9.0a", mixed=True)]).choice is None


@pytest.mark.parametrize(
    ("traits", "node", "obstacle", "value"),
    [
        ({"stack": STACK._replace(torch="2.6.0")}, Facts(), Obstacle.ENVIRONMENT, "'2.6.0'"),
        ({"stack": STACK._replace(cxx11_abi=True)}, Facts(), Obstacle.ENVIRONMENT, "C++11 ABI"),
        ({"stack": STACK._replace(torch_build="vendor")}, Facts(), Obstacle.ENVIRONMENT, "'vendor'"),
        ({"stack": STACK._replace(python="cp312")}, Facts(), Obstacle.ENVIRONMENT, "'cp312'"),
        ({"accelerator": "cpu"}, Facts(), Obstacle.BUILDER, "cpu accelerator"),
        ({"op": "cpu_adam"}, Facts(), Obstacle.BUILDER, "cpu_adam"),
        ({}, Facts(source=b"edited"), Obstacle.INPUTS, "deepspeed/ops/csrc/op.cpp"),
        ({"arch": "8.0"}, Facts("7.5;8.0"), Obstacle.GPU, "arch 7.5"),
        ({"arch": "8.0+PTX"}, Facts("9.0", driver=(12, 2)), Obstacle.GPU, "12.4 driver"),
        ({"cpu": 4}, Facts(cpu_level=3), Obstacle.CPU, "x86-64-v4"),
        ({"symbols": {"GLIBCXX": (3, 4, 30)}}, Facts(), Obstacle.SYMBOLS, "GLIBCXX_3.4.30"),
        ({"symbols": {"GLIBC": (2, 34)}}, Facts(), Obstacle.SYMBOLS, "GLIBC_2.34"),
        ({"libraries": ("libc10.so", "libcufile.so.0")}, Facts(), Obstacle.LIBRARY, "libcufile.so.0"),
    ],
)
def test_a_rejection_names_what_differs(traits, node, obstacle, value):
    choice, [rejection] = select(REQUEST, node, [make_artifact(**traits)])
    assert (choice, rejection.obstacle) == (None, obstacle)
    assert value in rejection.reason


def test_the_words_for_what_a_node_is_too_old_for():
    builds = [make_artifact(symbols={"GLIBCXX": (3, 4, 30)}), make_artifact(arch="8.0+PTX")]
    assert [each.reason for each in select(REQUEST, Facts("9.0", driver=(12, 2)), builds).rejections] == [
        "it needs GLIBCXX_3.4.30, and this node stops at 3.4.25",
        "it has GPU code for 8.0+PTX, which does not run on arch 9.0 (its PTX needs a CUDA 12.4 driver, not 12.2)",
    ]


def test_another_builder_of_the_same_name_is_rejected():
    selection = select(REQUEST._replace(builder="cpu.fused_adam.Builder"), Facts(), [make_artifact()])
    assert selection.rejections[0].obstacle is Obstacle.BUILDER


def test_the_nearest_rejection_comes_first():
    far, near = make_artifact(stack=STACK._replace(torch="2.6.0")), make_artifact(arch="7.0")
    assert [each.artifact for each in select(REQUEST, Facts("8.0"), [far, near]).rejections] == [near, far]


def test_a_slower_trusted_build_beats_a_faster_untrusted_one():
    slow, fast = make_artifact(cpu=3), make_artifact(cpu=4)
    assert select(REQUEST, Facts(untrusted=[fast]), [slow, fast]).choice == slow


def test_an_op_without_gpu_code_never_asks_for_gpus():
    assert select(REQUEST, Facts("asking for these fails"), [make_artifact(cpu=3)]).choice


ARCHS = st.lists(st.sampled_from(["7.0", "7.5", "8.0", "8.6", "9.0"]), max_size=3).map(" ".join)
ARTIFACTS = st.lists(st.builds(make_artifact, arch=ARCHS, cpu=st.sampled_from([None, 2, 3, 4])), max_size=6)


@given(ARTIFACTS, ARCHS, st.integers(1, 4), st.randoms(use_true_random=False))
def test_the_choice_runs_here_whatever_the_order(artifacts, gpus, level, random):
    def runs(artifact):
        needs = artifact.manifest.requirements
        return (needs.cpu_level or 1) <= level and all(
            not needs.cubins or any(code.major == gpu.major and code.minor <= gpu.minor for code in needs.cubins)
            for gpu in node.gpus
        )

    node = Facts(gpus, level)
    choice = select(REQUEST, node, artifacts).choice
    assert runs(choice) if choice else not any(map(runs, artifacts))
    assert select(REQUEST, node, random.sample(artifacts, len(artifacts))).choice == choice
