"""Building the toy package for real. Tests that need no CUDA use the cpu environment, whose torch starts sooner."""

import re
import signal
import threading
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import lab
from dsprebuild.builder.audit import read_binary
from support import packages
from support.artifacts import listed_in, open_cache
from support.processes import DSPREBUILD, dsprebuild, dsprebuild_json, run, start
from support.slurm import cluster, until


@pytest.fixture
def build(cpu_base, toolchains):
    return partial(dsprebuild_json, "build", "--python", cpu_base, "--accelerator", "cpu", "--package")


def wheels(cache):
    return sorted(Path(cache).glob("v3/wheels/*/*.whl"))


def compiled(report):
    """The names of the files that a build has compiled."""
    commands = [line.split() for line in Path(report["log"]).read_text().splitlines() if " -MD -MF " in line]
    return sorted(Path(words[words.index("-c") + 1]).name for words in commands if "compiled.o" in words[-1])


def answers(prefix, wheel, folder):
    zipfile.ZipFile(wheel).extractall(folder)
    return packages.toy_answers(prefix, PYTHONPATH=folder)


def test_the_wheel_has_only_the_sites_archs_and_names_no_folder_of_this_host(toy_site, tmp_path):
    [record], [wheel] = listed_in(open_cache(toy_site / "cache")), wheels(toy_site / "cache")
    zipfile.ZipFile(wheel).extractall(tmp_path / "wheel")
    binary = read_binary(next(tmp_path.glob("wheel/toy_kernels/*.so")))
    assert (sorted(map(str, binary.cubins)), binary.ptx, binary.search_paths) == (["8.0", "9.0"], set(), [])
    assert record.artifact.manifest.provenance.checks == ("audited", "loaded") and "manylinux" in wheel.name
    metadata = next(tmp_path.glob("wheel/*.dist-info/METADATA")).read_text().splitlines()
    assert [line.split()[1] for line in metadata if line.startswith("Requires-Dist")] == ["packaging", "torch==2.5.1"]


def test_a_repeated_build_runs_nothing(toy_site):
    wanted = ["--python", lab.environment("cu124"), "--package", next(toy_site.glob("*.tar.gz")), "--arch", "9.0"]
    report = dsprebuild_json("build", *wanted, "--cache", toy_site / "cache")
    assert (len(report["cached"]), report["planned"], report["log"]) == (1, [], None)


def test_it_is_the_stock_build_and_an_edit_or_a_variable_is_another(build, cpu_base, tmp_path):
    source = packages.toy(tmp_path)
    before = sorted(source.rglob("*"))
    assert compiled(build(source)) == ["factor.c", "module.cpp"] and sorted(source.rglob("*")) == before
    [ours] = wheels(tmp_path / "cache")
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path / "stock"]
    run(cpu_base / "bin/python", "-m", "pip", "wheel", *options, packages.toy(tmp_path / "stock"))
    [stock] = tmp_path.glob("stock/*.whl")
    found, expected = (answers(cpu_base, wheel, tmp_path / wheel.stem) for wheel in (ours, stock))
    assert found == expected | {"standard": 201703} and found["scaled"] == 6
    assert sorted(each.name for each in tmp_path.glob(f"{ours.stem}/toy_kernels/*.*")) == sorted(
        each.name for each in tmp_path.glob(f"{stock.stem}/toy_kernels/*.*")
    )

    (source / "csrc/factor.c").write_text((source / "csrc/factor.c").read_text().replace("FACTOR", "FACTOR + 1"))
    assert compiled(build(source, variables={"TOY_FACTOR": 100})) == ["factor.c"]  # That variable is not passed on.
    build(f"TOY_FACTOR=5 {source}")
    scaled = [
        answers(cpu_base, each, tmp_path / each.stem)["scaled"] for each in wheels(tmp_path / "cache") if each != ours
    ]
    assert sorted(scaled) == [9, 18]


def test_a_file_is_compiled_again_once_its_embedded_data_or_its_file_of_flags_has_changed(build, cpu_base, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "setup.py").write_text(
        "from setuptools import Extension, setup\n"
        "flagged = Extension('flagged', ['flagged.c'], extra_compile_args=['@flags'])\n"
        "setup(name='tiny', version='1', ext_modules=[flagged, Extension('rest', ['embeds.c', 'plain.c'])])\n"
    )
    (source / "flagged.c").write_text("int number = NUMBER;\n")
    (source / "embeds.c").write_text('__asm__(".incbin \\"data\\"");\n')
    (source / "plain.c").write_text("int plain;\n")
    for number in "12":
        (source / "flags").write_text(f"-DNUMBER={number}")
        (source / "data").write_text(number)
        report = build(source)
    assert compiled(report) == ["embeds.c", "flagged.c"]
    pins = dsprebuild_json("pin", "--python", cpu_base, "--accelerator", "cpu", "--package", "tiny")["requirements"]
    assert [pin[-20:] for pin in pins] == [report["published"][0]["id"], "--no-binary=torch"]


def test_a_failure_shows_the_first_error_publishes_nothing_and_keeps_what_compiled(build, tmp_path):
    source = packages.toy(tmp_path)
    (source / "csrc/module.cpp").write_text("int answer = no_such_name;\n")
    report = build(source, "-j2", status=1)
    assert (
        report["failed"][0]["reason"].startswith("csrc/module.cpp:1:14: error")
        and "no_such_name" in Path(report["log"]).read_text()
    )
    (source / "csrc/module.cpp").write_text("int missing();\nint answer = missing();\n")
    report = build(source, status=1)
    assert "undefined symbol" in report["failed"][0]["reason"] and compiled(report) == ["module.cpp"]
    assert wheels(tmp_path / "cache") == []


def test_a_setup_py_downloads_nothing_and_the_source_comes_from_pips_links(build, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(500)

    asked, links = [], packages.toy_sdist(tmp_path / "links").parent
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        spec = f"TOY_WHEEL_URL=http://127.0.0.1:{server.server_port}/toy.whl Toy_Kernels<2"
        report = build(spec, variables={"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": links})
        server.shutdown()
    assert (asked, [each["op"] for each in report["published"]]) == ([], ["package_toy_kernels"])


def test_a_library_that_a_package_compiles_itself_is_for_the_sites_cpu_and_says_so(build, tmp_path):
    (source := tmp_path / "source").mkdir()
    library = ("fast", {"sources": ["fast.c"], "cflags": ["-msse2", "-march=native"]})
    (source / "setup.py").write_text(
        "from setuptools import Extension, setup\n"
        f"setup(name='tiny', libraries=[{library}], ext_modules=[Extension('tiny', ['tiny.c'])])\n"
    )
    (source / "fast.c").write_text("#if !defined __SSE4_2__ || defined __AVX__\n#error It is not for v2.\n#endif\n")
    (source / "tiny.c").touch()
    build(source, "--cpu", "v2")
    [record] = listed_in(open_cache(tmp_path / "cache"))
    assert record.artifact.manifest.requirements.cpu_level == 2


@pytest.mark.matrix
def test_a_setup_py_that_calls_the_hosts_compiler_by_its_path_is_refused(build, host_compiler, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "setup.py").write_text(
        "import os, setuptools\n"
        f"os.system('{host_compiler.c_compiler} -march=native -c fast.c')\n"
        "tiny = setuptools.Extension('tiny', ['tiny.c'], extra_objects=['fast.o'])\n"
        "setuptools.setup(name='tiny', ext_modules=[tiny])\n"
    )
    (source / "fast.c").touch()
    (source / "tiny.c").touch()
    assert "fast.o" in build(source, status=1)["failed"][0]["reason"] and wheels(tmp_path / "cache") == []


@pytest.mark.matrix
def test_nvidia_smi_tells_a_setup_py_the_gpu_that_it_builds_for(toolchains, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "setup.py").write_text(
        "import setuptools, subprocess\n"
        "arch = subprocess.getoutput('nvidia-smi --query-gpu=compute_cap --format=csv,noheader')\n"
        "setuptools.setup(name='tiny', version=arch, ext_modules=[setuptools.Extension('tiny', ['tiny.c'])])\n"
    )
    (source / "tiny.c").touch()
    dsprebuild("build", "--python", lab.environment("cu124"), "--package", source, "--arch", "8.6")
    [record] = listed_in(open_cache(tmp_path / "cache"))
    assert record.artifact.manifest.provenance.version == "8.6"


@pytest.mark.matrix
def test_a_setup_py_that_takes_back_its_change_to_a_header_is_refused(build, tmp_path):
    source = packages.toy(tmp_path)
    with (source / "setup.py").open("a") as stream:
        stream.write("open('csrc/factor.h', 'a').write('#define LATE 1')\n")
    assert "csrc/factor.h" in build(source, status=1)["failed"][0]["reason"]


@pytest.mark.matrix
def test_the_archs_that_a_setup_py_gives_to_torch_are_its_list(toolchains, tmp_path):
    source = packages.toy(tmp_path)
    script = re.sub(r"    nvcc \+= .*\n", "", (source / "setup.py").read_text())
    script = re.sub(r"nvcc = .*", "nvcc, os.environ['TORCH_CUDA_ARCH_LIST'] = flags, '9.0a'", script)
    (source / "setup.py").write_text(script)
    wanted = ["build", "--python", lab.environment("cu124"), "--package", source, "--arch"]
    assert dsprebuild_json(*wanted, "9.0")["published"][0]["requirements"]["cubins"] == ["9.0a"]
    assert "8.0" in dsprebuild_json(*wanted, "8.0", status=1)["failed"][0]["reason"]


def test_a_binary_that_we_did_not_compile_is_refused(build, tmp_path):
    (packages.toy(tmp_path) / "toy_kernels/vendored.so").write_bytes(b"\x7fELF")
    assert "toy_kernels/vendored.so" in build(tmp_path / "toy", status=1)["failed"][0]["reason"]


@pytest.mark.parametrize(
    ("spec", "status"), [("./absent", 2), ("toy-kernels==9", 1), ("apex", 1), ("{folder}", 1), ("{folder}/bad.zip", 1)]
)
def test_a_source_that_cannot_be_had_is_an_error(spec, status, build, tmp_path):
    links = packages.toy_sdist(tmp_path / "links").parent
    (links / "bad.zip").write_text("no archive")
    report = build(spec.format(folder=links), status=status, variables={"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": links})
    assert report.get("error") or report["failed"]


def test_a_wheel_that_should_have_gpu_code_and_has_none_is_an_error(toolchains, tmp_path):
    wanted = ["--python", lab.environment("cu124"), "--package", f"TOY_NO_CUDA=1 {packages.TOY}", "--arch", "8.0"]
    assert "CUDA" in dsprebuild_json("build", *wanted, status=1)["failed"][0]["reason"]
    assert wheels(tmp_path / "cache") == []


def test_an_array_shares_the_files_of_a_fleets_package(toolchains, tmp_path, monkeypatch):
    packages.toy_sdist(tmp_path)
    (file := tmp_path / "dsprebuild.toml").write_text(
        'ops = []\npackages = ["toy_kernels-1.2.tar.gz"]\n'
        f'[environments.now]\npython = "{lab.environment("cu124")}"\n'
        '[nodes.gpu]\ncpu = "v3"\narch = "A100"\n[nodes.login]\ncpu = "v3"\n'
    )
    dsprebuild("status", "--fleet", file, status=1)
    with cluster(monkeypatch):
        [result] = dsprebuild_json("build", "--fleet", file, "--executor", "slurm", "-j1")["builds"]
    shares = [log.read_text() for log in tmp_path.glob("build/slurm/*.out")]
    assert [share.count(": compile ") for share in shares] == [1, 1, 1]
    assert [each["requirements"]["cubins"] for each in result["published"]] == [["8.0"]]
    dsprebuild("status", "--fleet", file)


@pytest.mark.matrix
def test_a_git_branch_is_built_again_once_it_has_moved(build, tmp_path):
    source = packages.toy(tmp_path)
    git = partial(run, "git", "-c", "user.name=a", "-c", "user.email=a@example.org", cwd=source)
    git("init", "--initial-branch", "main")
    counts = []
    for text in ("", "", "# more\n"):
        (source / "README").write_text(text)
        git("add", ".")
        git("commit", "--allow-empty", "--message", "work")
        counts.append(len(build(f"git+file://{source}@main")["published"]))
    assert counts == [1, 0, 1]


@pytest.mark.matrix
def test_a_killed_build_goes_on_and_another_arch_compiles_only_the_gpus_files(toolchains, tmp_path):
    wanted = ["build", "--python", lab.environment("cu124"), "--package", packages.TOY, "-j1", "--arch"]
    with start(*DSPREBUILD, *wanted, "8.0") as process:
        until(lambda: any(tmp_path.glob("build/v3-*/objects/*.json")), "the first object")
        process.send_signal(signal.SIGKILL)
    assert "kernel.cu" not in compiled(dsprebuild_json(*wanted, "8.0"))
    assert compiled(dsprebuild_json(*wanted, "8.0;9.0")) == ["kernel.cu"]


@pytest.mark.matrix
def test_code_that_a_setup_py_fits_to_one_gpu_is_not_given_to_another(toolchains, tmp_path):
    prefix, found = lab.environment("cu124"), []
    for arch in ("8.0", "8.0;9.0"):
        wanted = ["--python", prefix, "--package", f"TOY_ASKS_GPU=1 {packages.TOY}", "--arch", arch]
        dsprebuild("build", *wanted, "--cache", tmp_path / arch)
        found.append(answers(prefix, *wheels(tmp_path / arch), tmp_path / f"wheel-{arch}")["major"])
    assert found == [8, 0]


@pytest.mark.matrix
@pytest.mark.parametrize("stack", ["torch112", "py38", "cu132"])
def test_the_oldest_and_newest_pythons_and_torches_build_it(stack, toolchains, tmp_path):
    prefix = lab.environment(stack)
    dsprebuild("build", "--python", prefix, "--accelerator", "cpu", "--package", packages.TOY)
    assert answers(prefix, *wheels(tmp_path / "cache"), tmp_path / "wheel")["scaled"] == 6


@pytest.mark.matrix
def test_what_setup_py_imports_is_supplied_outside_the_environment(cpu_base, toolchains, tmp_path):
    prefix = lab.clone(cpu_base, tmp_path / "env", without=["setuptools", "wheel", "distutils", "_distutils_hack"])
    before = sorted(lab.site_packages(prefix).iterdir())
    dsprebuild("build", "--python", prefix, "--accelerator", "cpu", "--package", packages.TOY)
    assert sorted(lab.site_packages(prefix).iterdir()) == before


@pytest.mark.matrix
def test_cudas_other_parts_are_supplied_and_the_wheel_is_signed(toolchains, tmp_path):
    """The profiler's header and the driver's stub are packaged apart from nvcc. Its files are also linked by nvcc."""
    source = packages.toy(tmp_path / "a folder")
    (source / "csrc/factor.h").write_text("#include <cuda_profiler_api.h>\n" + (source / "csrc/factor.h").read_text())
    script = (source / "setup.py").read_text().replace('"--threads", "4"', '"-rdc=true"')
    more = 'extra_compile_args=arguments | {"nvcc_dlink": ["-dlink"]}, libraries=["cuda"]'
    (source / "setup.py").write_text(script.replace("extra_compile_args=arguments", more))
    dsprebuild("keygen", tmp_path / "key")
    keys = {"DSPREBUILD_SIGNING_KEY": tmp_path / "key", "DSPREBUILD_TRUSTED_KEYS": tmp_path / "key.pub"}
    wanted = ["--python", lab.environment("cu124"), "--package", source, "--arch", "8.0"]
    [built] = dsprebuild_json("build", *wanted, variables=keys)["published"]
    assert built["signed_by"] and "libcuda.so.1" in built["requirements"]["libraries"]
    assert len(dsprebuild_json("build", *wanted, variables=keys)["cached"]) == 1
    assert "#sha256=" in dsprebuild("pin", *wanted, variables=keys).stdout
