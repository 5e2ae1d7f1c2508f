"""What an extension's name covers, and what it leaves out. Nothing here needs torch or a compiler."""

import json
import os
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsprebuild.model.gpu import parse_archs
from dsprebuild.providers.extension import flags
from dsprebuild.providers.extension.call import Call
from dsprebuild.providers.extension.provider import Extensions
from dsprebuild.providers.loading import Unservable
from support.extensions import write_project

DEFAULTS = {
    **dict.fromkeys(["extra_cflags", "extra_cuda_cflags", "extra_ldflags", "build_directory", "with_cuda"]),
    "name": "toy",
    "is_python_module": True,
}


def call_in(folder, sources=("module.cpp",), **arguments):
    files = {"sources": [folder / "src" / name for name in sources]} if sources else {}
    given = {**DEFAULTS, "extra_include_paths": [str(folder / "include")], **files, **arguments}
    return Call.of(given, [str(folder / "torch")])


def op_in(folder, *sources, **arguments):
    return call_in(folder, *sources, **arguments).read().op


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path / "project").parent


def test_the_name_of_a_stored_extension_never_changes(tmp_path):
    write(tmp_path / "src/module.cpp", '#include "a.h"\n#include <vector>\n')
    write(tmp_path / "include/a.h", "// a\n")
    assert op_in(tmp_path, name="My_Ext", extra_cflags=["-O3"]) == "extension_my_ext_f4cab6449056861e2941"


def test_the_place_of_an_install_does_not_count(project, tmp_path):
    def op(folder):
        options = {"extra_cflags": [f"-isystem {shlex.quote(str(folder))}/shared", "-I/no/such/cuda/include"]}
        options["extra_ldflags"] = [shlex.quote(f"-L{folder}"), shlex.quote(f"-Wl,-rpath,{folder}"), "-lfoo"]
        return op_in(folder, build_directory=folder / "build", verbose=folder == project, **options)

    assert op(project) == op(write_project(tmp_path / "far/away/it's here").parent)


@pytest.mark.parametrize("file", ["src/module.cpp", "include/answer.h", "shared/base.h", "src/answer.h"])
def test_an_edited_file_or_a_new_one_that_hides_a_header_gives_another_name(project, file):
    before = op_in(project)
    with (project / file).open("a") as stream:
        stream.write("// edited\n")
    assert op_in(project) != before


def test_a_file_that_nothing_includes_does_not_count(project):
    before = op_in(project)
    write(project / "include/other.h")
    assert op_in(project) == before


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('#if 0\n  #  include "late.h"\n#endif', []),
        ("#if __has_include(<late.h>)\n#endif", []),
        ('#define HEADER "late.h"\n#include HEADER', []),
        ("#include HEADER", ["-DHEADER='\"late.h\"'"]),
        ("#include STRING(HEADER)", ["-DHEADER={project}/include/late.h"]),
        ("#define HEADER late.h\n#include STRING(HEADER)", []),
        ("", ["-include {project}/include/late.h"]),
    ],
)
def test_every_way_to_reach_a_header_is_followed(project, text, options):
    write(project / "src/module.cpp", text)
    cflags = [option.replace("{project}", str(project)) for option in options]
    names = []
    for content in ("// one", "// two"):
        write(project / "include/late.h", content)
        names.append(op_in(project, extra_cflags=cflags))
    assert names[0] != names[1]


def test_a_header_with_an_absolute_path_counts_where_no_folder_is_searched(project):
    write(project / "src/module.cpp", f"#include <{project}/shared/base.h>")
    before = op_in(project, extra_include_paths=None)
    write(project / "shared/base.h")
    assert op_in(project, extra_include_paths=None) != before


def test_headers_that_include_each_other_are_read_once(project):
    write(project / "shared/base.h", '#include "../include/answer.h"')
    assert len(call_in(project).read().units[0].files) == 3


def test_the_headers_of_torch_and_cuda_are_left_to_the_builder(project):
    before = op_in(project)
    for file in ("torch/csrc/Python.h", "cuda/Python.h", "cuda/cuda_runtime.h"):
        write(project / file)
    folders = [str(project / name) for name in ("torch/csrc", "cuda", "include")]
    assert op_in(project, extra_include_paths=folders) == before


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"is_python_module": False},
        {"with_cuda": True},
        {"extra_cflags": ["-O3"]},
        {"extra_cflags": ["-march=native"]},
        {"extra_ldflags": ["-lfoo"]},
    ],
)
def test_whatever_changes_the_binary_gives_another_name(project, change):
    assert op_in(project, **change) != op_in(project)


def test_inline_sources_count_with_their_headers_and_their_functions(project):
    def op(text='#include "answer.h"', **more):
        return op_in(project, (), **{"cpp_sources": text, "cuda_sources": None, "functions": None, **more})

    names = [op(), op("int x;"), op(functions=["f"]), op(cuda_sources="int y;")]
    assert op(['#include "answer.h"'], build_directory=project) == names[0]
    write(project / "shared/base.h")
    assert len({*names, op()}) == 5


@pytest.mark.parametrize(
    ("option", "archs"),
    [
        ("-gencode arch=compute_80,code=sm_80 --threads 8", "8.0"),
        ("-gencode=arch=compute_90a,code=sm_90a -ccbin /usr/bin/g++-12", "9.0a"),
        ("--generate-code=arch=compute_75,code=[compute_75,sm_75] -arch=sm_120 -t4", "7.5;12.0"),
        ("-arch=native", ""),
    ],
)
def test_flags_that_name_a_gpu_become_targets(project, tmp_path, option, archs):
    call = call_in(project, ["kernel.cu"], extra_cuda_cflags=["-O3", option])
    assert call.read().op == op_in(project, ["kernel.cu"], extra_cuda_cflags=["-O3"])
    _, recorded = Extensions(tmp_path).record(json.loads(json.dumps(call._asdict())), tmp_path / "copy")
    assert recorded.op == call.read().op and recorded.has_gpu_code
    assert recorded.archs == (parse_archs(archs) if archs else ())


@pytest.mark.parametrize(
    ("words", "level"),
    [("-O3 -mtune=native -mno-avx", 0), ("-msse4.2", 2), ("-mavx2 -mfma", 3), ("-Xcompiler=-O3,-mavx512f", 4)],
)
def test_flags_that_switch_on_instructions_become_a_cpu_level(words, level):
    assert flags.cpu_level_needed(words.split()) == level


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"is_standalone": True}, "standalone"),
        ({"with_sycl": True}, "with_sycl"),
        ({"extra_cflags": ["-mamx-tile"]}, "-mamx-tile"),
        ({"extra_cflags": ["$(pkg-config --cflags x)"]}, "shell"),
        ({"extra_cflags": ["'"]}, "quote"),
        ({"extra_ldflags": ["/opt/libmine.a"]}, "names a file"),
        ({"extra_ldflags": ["-Wl,--version-script=exports.map"]}, "names a file"),
        ({"sources": ["/no/such.cpp"]}, "cannot be read"),
    ],
)
def test_what_cannot_be_told_from_files_is_left_to_torch(project, change, words):
    with pytest.raises(Unservable, match=words):
        given = {**DEFAULTS, "extra_include_paths": None, "sources": [project / "src/module.cpp"], **change}
        Call.of(given, []).read()


def test_the_builders_copy_holds_just_the_files_that_were_found(project, tmp_path):
    Extensions(tmp_path).record(call_in(project)._asdict(), copy := tmp_path / "copy")
    files = {os.path.relpath(file, copy) for file in copy.rglob("*") if file.is_file() and file.name != ".keep"}
    assert files == {"src/module.cpp", "include/answer.h", "shared/base.h"}


@given(st.lists(st.text("-Iarch=_ ,'\"\\/.tLm8$", max_size=12), max_size=5))
def test_any_flags_are_sorted_or_refused(fragments):
    try:
        pairs = list(flags.split_flags(fragments))
        words = flags.plain_flags(pairs)
    except Unservable:
        return
    assert all(os.path.isabs(path) for _, path in flags.places_in(pairs, "/build"))
    assert not any("/" in word for word in words)
