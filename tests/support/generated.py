"""Generated extensions, each a seeded mix of the ways in which a compile can depend on its surroundings.

They include only Python.h, so each compiles in a moment. A project's module has one constant for each of its features.
"""

import json
import random
import subprocess
from collections.abc import Callable, Mapping
from typing import NamedTuple

LOCAL = "usr-local-include"  # This folder is mounted on /usr/local/include.


class Feature(NamedTuple):
    code: str = ""  # It defines VALUE, a number or a string.
    files: Mapping[str, str | Callable] = {}  # `{here}` stands for the project's folder, and `{id}` for its name.
    change: Mapping[str, str | Callable] = {}  # These files are written the day after, and they change VALUE.
    arguments: Mapping[str, list[str]] = {}
    variables: Mapping[str, list[str]] = {}
    stays_put: bool = False  # The binary depends on where the project is.


def _library(function, value):
    def make(file):
        source, output = f"int {function}(void) {{ return {value}; }}", file.with_suffix(".o")
        subprocess.run(["gcc", "-xc", "-fPIC", "-c", "-", "-o", output], input=source, text=True, check=True)
        file.unlink(missing_ok=True)
        joining = ["ar", "rcs", file, output] if file.suffix == ".a" else ["gcc", "-shared", output, "-o", file]
        subprocess.run(joining, check=True)

    return make


def _header(include, file, **more):
    """A header that is found, and later edited."""
    return Feature(f"#include {include}", {file: "#define VALUE 1\n"}, {file: "#define VALUE 2\n"}, **more)


def _hidden(include, file, by, **more):
    """A header that is found, until another of its name comes first."""
    return Feature(f"#include {include}", {file: "#define VALUE 3\n"}, {by: "#define VALUE 4\n"}, **more)


def _probe(test, appears=None, before="", **more):
    code = f"{before}\n#if {test}\n#define VALUE 5\n#else\n#define VALUE 6\n#endif"
    return Feature(code, change={appears: ""} if appears else {}, **more)


def _linked(name, file, flags, **more):
    code = f'extern "C" int {name}();\n#define VALUE {name}()'
    return Feature(code, {file: _library(name, 7)}, {file: _library(name, 8)}, {"extra_ldflags": flags}, **more)


def _cflags(*flags):
    return {"arguments": {"extra_cflags": list(flags)}}


_INCLUDE = {"arguments": {"extra_include_paths": ["{here}/include"]}}
_CPATH = {"variables": {"CPATH": ["{here}/cpath"]}}
_EMBEDDED = (
    'asm(".data\\n{0}: {1}\\n.text");\nextern "C" __attribute__((visibility("hidden"))) char {0};\n#define VALUE {0}'
)
_PASTED = "#define TEXT(x) #x\n#define NAME(a, b) TEXT(a##b.h)\n#include NAME(pas, ted)"

FEATURES = {
    "beside_source": _header('"beside.h"', "src/beside.h"),
    "above_source": _header('"../above.h"', "above.h"),
    "included_folder": _header("<deep/down.h>", "include/deep/down.h", **_INCLUDE),
    "isystem": _header("<quiet.h>", "quiet/quiet.h", **_cflags("-isystem {here}/src/../quiet")),
    "idirafter": _header("<last.h>", "last/last.h", **_cflags("-idirafter{here}/last")),
    "through_preprocessor": _header("<wp.h>", "wp/wp.h", **_cflags("-Wp,-I{here}/wp"), stays_put=True),
    "absolute": _header('"{here}/absolute.h"', "absolute.h", stays_put=True),
    "pasted_name": _header("", "src/pasted.h")._replace(code=_PASTED),
    "forced": Feature(
        "#define VALUE FORCED",
        {"forced.h": "#define FORCED 1\n"},
        {"forced.h": "#define FORCED 2\n"},
        **_cflags("-include {here}/forced.h"),
    ),
    "cpath": _header("<cutlass/cutlass.h>", "cpath/cutlass/cutlass.h", **_CPATH),
    "own_expat_on_cpath": _header("<expat.h>", "cpath/expat.h", **_CPATH),
    "cplus_include_path": _header("<plus.h>", "plus/plus.h", variables={"CPLUS_INCLUDE_PATH": ["{here}/plus"]}),
    "usr_local": _header("<{id}.h>", f"../{LOCAL}/{{id}}.h"),
    "beside_a_toolkit": Feature(
        "#include <zconf.h>",
        {"prefix/cuda_occupancy.h": "", "prefix/cuda_fp16.h": "", "prefix/zconf.h": '#define VALUE "own"\n'},
        {"prefix/zconf.h": '#define VALUE "edited"\n'},
        {"extra_include_paths": ["{here}/prefix"]},
    ),
    "hidden_by_source_folder": _hidden('"twin.h"', "include/twin.h", "src/twin.h", **_INCLUDE),
    "hidden_in_subfolder": _hidden('"sub/twin.h"', "include/sub/twin.h", "src/sub/twin.h", **_INCLUDE),
    "hidden_by_new_folder": _hidden("<old.h>", "old/old.h", "new/old.h", **_cflags("-I{here}/new", "-I{here}/old")),
    "hidden_by_cpath": _hidden("<low.h>", "low/low.h", "cpath/low.h", **_cflags("-isystem{here}/low"), **_CPATH),
    "next": Feature(
        "#include <next.h>",
        {"one/next.h": "#include_next <next.h>\n", "two/next.h": "#define VALUE 1\n"},
        {"two/next.h": "#define VALUE 2\n"},
        **_cflags("-I {here}/one", "-I {here}/two"),
    ),
    "probe": _probe('__has_include("maybe.h")', "src/maybe.h"),
    "probe_by_macro": _probe("HAS(<wrapped.h>)", "cpath/wrapped.h", "#define HAS(x) __has_include(x)", **_CPATH),
    "probe_finds_cpath": _probe("__has_include(<tuning.h>)", files={"cpath/tuning.h": ""}, **_CPATH),
    "probe_finds_system": _probe("__has_include(<zlib.h>)"),
    "probe_finds_c_library": _probe("__has_include(<sys/single_threaded.h>)"),
    "c_librarys_version": Feature("#define VALUE __GLIBC_MINOR__"),
    "own_stand_in_for_cuda": _header("<cuda_runtime.h>", "shim/cuda_runtime.h", **_cflags("-I{here}/shim")),
    "named_like_a_system_library": _linked("own_util", "util/libutil.a", ["-L{here}/util -lutil"]),
    "probe_usr_local": _probe("__has_include(<{id}-late.h>)", f"../{LOCAL}/{{id}}-late.h"),
    "probe_build_folder": _probe("__has_include(<made.h>)", "../jit/{id}/made.h", **_cflags("-I.")),
    "incbin": Feature(
        _EMBEDDED.format("embedded", '.incbin \\"data.bin\\"'),
        {"include/data.bin": "A"},
        {"include/data.bin": "B"},
        **_INCLUDE,
    ),
    "assembler_include": Feature(
        _EMBEDDED.format("assembled", '.include \\"{here}/part.s\\"'),
        {"part.s": ".byte 1\n"},
        {"part.s": ".byte 2\n"},
        stays_put=True,
    ),
    "own_path": Feature("#define VALUE __FILE__", stays_put=True),
    "system_library": Feature(
        "#include <zlib.h>\n#define VALUE zlibVersion()",
        arguments={"extra_cflags": ["-I/usr/include"], "extra_ldflags": ["-lz"]},
    ),
    "own_copy_of_a_library": _linked(
        "own_expat", "lib/libexpat.so", ["-L{here}/lib", "-Wl,-rpath,{here}/lib", "-lexpat"], stays_put=True
    ),
    "static_by_path": _linked("by_path", "libby_path.a", ["{here}/libby_path.a"]),
    "static_by_variable": _linked("by_var", "libs/libvar.a", ["-lvar"], variables={"LIBRARY_PATH": ["{here}/libs"]}),
    "hidden_library": _linked("two", "b/libtwo.a", ["-L{here}/a -L{here}/b -ltwo"])._replace(
        change={"a/libtwo.a": _library("two", 9)}
    ),
}

_OF_THE_SYSTEM = ("usr_local", "probe_finds_system", "probe_finds_c_library", "c_librarys_version", "system_library")

_MODULE = """#include <Python.h>
static PyObject* object(long value) {{ return PyLong_FromLong(value); }}
static PyObject* object(const char* value) {{ return PyUnicode_FromString(value); }}
{parts}
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{id}"}};
PyMODINIT_FUNC PyInit_{id}() {{ return {values} ? NULL : module; }}
"""

# Each project is loaded in a fork, since they use the same names. A miss is told as null.
JOB = """
import json, os, sys, traceback
from torch.utils import cpp_extension
for project in sys.argv[1:]:
    if os.fork():
        assert os.wait()[1] == 0
        continue
    call = json.load(open(f"{project}/call.json"))
    os.environ.update(call.pop("variables"))
    try:
        values = {name: value for name, value in vars(cpp_extension.load(**call)).items() if name[0] != "_"}
    except Exception as error:
        if type(error).__name__ != "MissError":
            raise
        values = None
    print("told:", json.dumps(values), flush=True)
    os._exit(0)
"""


def mixes(seed, count, toolchain):
    """Deal the features out to `count` projects. The managed compiler sees nothing of the system."""
    names = [name for name in FEATURES if toolchain != "managed" or name not in _OF_THE_SYSTEM]
    random.Random(seed).shuffle(names)
    return [names[start::count] for start in range(count)]


def write_project(folder, features, changed=None):
    """Write a project, with the day after's files for the feature `changed`. Its name is that of its folder."""

    def filled(text):
        return text.replace("{here}", str(folder)).replace("{id}", folder.name)

    call = {"name": folder.name, "sources": [f"{folder}/src/module.cpp"]}
    files, variables, parts = {}, {}, []
    for name in features:
        feature = FEATURES[name]
        files |= feature.files | (feature.change if name == changed else {})
        parts.append(f"{feature.code}\nstatic PyObject* get_{name}() {{ return object(VALUE); }}\n#undef VALUE")
        for target, lists in ((call, feature.arguments), (variables, feature.variables)):
            for key, items in lists.items():
                target[key] = list(dict.fromkeys([*target.get(key, []), *map(filled, items)]))
    added = " || ".join(f'PyModule_AddObject(module, "{name}", get_{name}())' for name in features)
    values = f"(!(module = PyModule_Create(&definition)) || {added})"
    source = _MODULE.format(id=folder.name, parts="\n".join(["static PyObject* module;", *parts]), values=values)
    call["variables"] = {name: ":".join(folders) for name, folders in variables.items()}
    for name, content in {**files, "src/module.cpp": source, "call.json": json.dumps(call)}.items():
        folder.mkdir(parents=True, exist_ok=True)
        (file := (folder / filled(name)).resolve()).parent.mkdir(parents=True, exist_ok=True)
        content(file) if callable(content) else file.write_text(filled(content))
    return folder
