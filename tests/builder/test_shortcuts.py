"""Which of torch's headers a file is first tried without, and which files share a unit."""

import pytest

from dsprebuild.builder import shortcuts
from dsprebuild.providers.sources import scan


@pytest.fixture
def sources(tmp_path):
    def write(**texts):
        for name, text in texts.items():
            (tmp_path / f"{name}.cpp").write_text(f"#include <torch/extension.h>\n{text}\n")
        return [scan(tmp_path, f"{name}.cpp", []) for name in texts]

    return write


@pytest.mark.parametrize(
    ("text", "headers"),
    [
        ("torch::Tensor f(at::Half, torch::kFloat32);\n// torch::empty", "Config core/Tensor Dispatch"),
        ("at::empty({1}); guard(device_of(x));", "Config core/Tensor Dispatch DeviceGuard ops/empty"),
        ("torch::empty({1});", None),
        ("at::empty({1}); torch :: empty({1});", None),
        ("using namespace torch; at::empty({1});", None),
        ("using namespace at;\n#if TORCH_VERSION_MAJOR > 1\n#endif", "Config core/Tensor Dispatch"),
        ("#if defined(A) && \\\n  defined(TORCH_FN)\n#endif", None),
        ("at::std(x, 1);", None),
        ("at::indexing::Slice();", None),
        ("TORCH_LIBRARY(mine, m) {}", None),
    ],
)
def test_aten_is_cut_down_only_where_no_name_can_change_its_meaning(tmp_path, sources, text, headers):
    (ops := tmp_path / "torch/include/ATen/ops").mkdir(parents=True)
    for name in ("empty", "std"):
        (ops / f"{name}.h").touch()
    found = shortcuts.stand_ins(tmp_path, sources(op=text), tmp_path / "torch")
    assert found.get("ATen/ATen.h") == (headers and "".join(f"#include <ATen/{each}.h>\n" for each in headers.split()))
    assert "torch/version.h" in found.get("torch/all.h", "torch/version.h")
    assert ("torch/csrc/autograd/generated/variable_factories.h" in found) == bool(headers)


@pytest.mark.parametrize(
    ("first", "second", "units"),
    [
        ("int f();", "int g();", [["a", "b"]]),
        ("using namespace std;", "int g();", [["b", "a"]]),
        ("using namespace std;", "using namespace mine;", [["a"], ["b"]]),
        ("using namespace pybind11::literals;", "int g();", [["a", "b"]]),
        ("#define TILE 4", "int TILE;", [["a"], ["b"]]),
        ("#ifdef TILE\n#endif", "#define TILE 4", [["a"], ["b"]]),
        ("static int rank = -1;", "static int rank;", [["a"], ["b"]]),
        ("static void f(float);", "void g() { f(1); }", [["a"], ["b"]]),
        ("#define TILE 4", "int g();", [["a", "b"]]),
    ],
)
def test_files_share_a_unit_unless_one_could_change_the_other(tmp_path, sources, first, second, units):
    found = shortcuts.units(tmp_path, sources(a=first, b=second))
    assert [[source.path[0] for source in unit] for unit in found] == units
