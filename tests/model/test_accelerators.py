"""The table of accelerators, and that CUDA stays in its folders."""

import ast
import re
import sys
from pathlib import Path

import pytest

from dsprebuild.accelerators import accelerator_with, has_gpus
from support.processes import run

ROOT = Path(__file__).parents[2]
MAY_NAME_CUDA = r"prebuild/(accelerators|builder/cuda|providers|doctor/log)/"


def lines_that_choose_cuda(source):
    """The word is also the name of a stored field, which a key or an argument may spell."""
    choices = [each for each in ast.walk(ast.parse(source)) if isinstance(each, (ast.Compare, ast.IfExp, ast.BoolOp))]
    operands = [each for choice in choices for each in ast.iter_child_nodes(choice)]
    operands += [item for each in operands for item in getattr(each, "elts", ())]
    return [each.lineno for each in operands if isinstance(each, ast.Constant) and each.value == "cuda"]


@pytest.mark.parametrize("line", ['a == "cuda"', 'a in ("cuda", b)', '"cuda" if a else b', 'a or "cuda"'])
def test_a_choice_of_cuda_is_seen(line):
    assert lines_that_choose_cuda(line) == [1]


def test_only_cudas_folders_the_providers_and_the_doctors_rules_compare_with_its_name():
    files = [
        file.relative_to(ROOT) for folder in ("prebuild", "cache_server") for file in (ROOT / folder).rglob("*.py")
    ]
    others = [file for file in files if not re.match(MAY_NAME_CUDA, str(file))]
    assert len(others) > 100
    assert [f"{file}:{line}" for file in others for line in lines_that_choose_cuda((ROOT / file).read_text())] == []


def test_gpus_mean_cuda():
    assert (accelerator_with(["8.0"]), accelerator_with([])) == ("cuda", "cpu")
    assert [name for name in ("cuda", "cpu", "rocm", "xpu", "") if has_gpus(name)] == ["cuda"]


def test_the_warm_path_imports_nothing_of_cudas():
    modules = "dsprebuild.hook.activation, dsprebuild.load.loader, dsprebuild.providers.deepspeed.patch"
    imported = run(sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)").stdout.split()
    assert [name for name in imported if "accelerators" in name and "cuda" in name] == []
    assert "dsprebuild.node.facts" in imported
