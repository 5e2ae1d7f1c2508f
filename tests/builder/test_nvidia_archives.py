"""Getting CUDA 11's parts from a mirror. The archives here are tiny; tests/matrix compiles with real ones."""

import hashlib
import io
import re
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.cuda import nvidia
from dsprebuild.builder.tool_folders import Unavailable
from dsprebuild.builder.toolchain import ToolchainChooser
from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.model.request import BuildRequest, Target
from support.artifacts import STACK, settings, stand_in_environment

NVCC = b"#!/bin/sh\necho 'release 11.8, V11.8.89'\n"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    pins = []
    for archive in nvidia.ARCHIVES:
        (file := tmp_path / "mirror" / archive.path).parent.mkdir(parents=True)
        files = {"LICENSE": b"terms", f"include/{archive.component}.h": b"", "lib/libbig_static.a": b""}
        files |= {"bin/nvcc": NVCC} if archive.component == "cuda_nvcc" else {}
        with tarfile.open(file, "w:xz") as tar:
            for name, data in files.items():
                member = tarfile.TarInfo(f"{archive.filename.removesuffix('.tar.xz')}/{name}")
                member.size, member.mode = len(data), 0o755
                tar.addfile(member, io.BytesIO(data))
        pins.append(archive._replace(size=file.stat().st_size, sha256=hashlib.sha256(file.read_bytes()).hexdigest()))
    monkeypatch.setattr(nvidia, "ARCHIVES", pins)
    return tmp_path / "mirror"


@pytest.fixture
def chooser(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "none"))
    environment = stand_in_environment(tmp_path, STACK._replace(cuda="11.7"))
    (environment.torch.parent / "nvidia/cublas/include").mkdir(parents=True)
    request = BuildRequest(targets=(Target(3, parse_archs("8.0")),), accelerator="cuda")
    return lambda place: ToolchainChooser(
        environment, request, Conda(settings(build_dir=tmp_path / "build", cuda_mirror=str(place)))
    )


@pytest.fixture
def url(mirror):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=mirror)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://user:secret@127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize("kind", ["folder", "file", "http"])
def test_the_small_archives_make_up_one_toolkit(mirror, url, chooser, kind, capsys):
    toolkit = chooser({"folder": mirror, "file": mirror.as_uri(), "http": url}[kind]).toolkit()
    prefix = toolkit.nvcc.parent.parent
    assert str(toolkit) == "nvcc 11.8.89 (managed)"
    assert {file.stem for file in prefix.glob("include/*")} == {
        "cuda_nvcc",
        "cuda_cudart",
        "cuda_cccl",
        "cuda_profiler_api",
    }
    assert (prefix / "share/licenses/cuda_nvcc/LICENSE").exists() and not list(prefix.glob("lib/*.a"))
    assert "secret" not in capsys.readouterr().err


def test_a_failed_download_lists_all_that_the_build_lacks_and_those_files_cure_it(mirror, url, chooser, tmp_path):
    with pytest.raises(Unavailable, match="answered 404") as failure:
        chooser(url + "elsewhere").toolkit()
    listed = re.findall(r"(?m)^  (\S+)$", str(failure.value))
    assert listed == [each.path for each in nvidia.ARCHIVES if each.component != "libcublas"]
    assert "secret" not in str(failure.value)

    (by_hand := tmp_path / "by hand").mkdir()
    for path in listed:
        (mirror / path).rename(by_hand / path.rpartition("/")[2])
    assert chooser(by_hand).toolkit().version == (11, 8)


@pytest.mark.parametrize("spoil", [lambda data: data[:-1], lambda data: data + b"more", lambda data: data[::-1]])
def test_a_file_with_another_hash_is_never_unpacked(mirror, chooser, tmp_path, spoil):
    file = mirror / nvidia.ARCHIVES[1].path
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(Unavailable, match=f"{file.name} .* not NVIDIA's"):
        chooser(mirror).toolkit()
    assert not list(tmp_path.glob("build/**/nvcc"))


def test_the_forecast_names_the_downloads_and_fetches_none(chooser, tmp_path):
    downloads = chooser(tmp_path / "none").downloads(with_toolkit=True)
    assert downloads["nvcc-11.8"] == 45167384
    assert "libcusparse-cuda-11.8" in downloads and "libcublas-cuda-11.8" not in downloads
    assert chooser(tmp_path / "none").forecast(with_toolkit=True).endswith("nvcc 11.8 (managed)")
