"""The wheels that we pack, judged by our own check and by the `wheel` project's reader."""

import email
import os
from importlib import metadata

import pytest
from wheel.wheelfile import WheelFile

from dsprebuild.builder.packing import pack_artifact, pack_own_wheel
from dsprebuild.cache.contents import check_wheel, wheel_metadata
from dsprebuild.cache.publisher import describe_wheel
from dsprebuild.model.wheel import Record
from support.artifacts import make_artifact


def read_with_hashes(file):
    with WheelFile(file) as wheel:  # It refuses a member that RECORD lacks or that has another hash there.
        return {name: wheel.read(name) for name in wheel.namelist()}


@pytest.mark.parametrize("op", ["fused_adam", "cpu_adam"])
def test_an_artifact_gives_the_same_wheel_whatever_the_time_and_the_mode_of_its_files(op, tmp_path, monkeypatch):
    artifact, wheels = make_artifact(op, binary=b"code"), []
    for seconds, mode in [(10**9, 0o600), (2 * 10**9, 0o755)]:
        (folder := tmp_path / str(seconds)).mkdir()
        (binary := folder / f"{op}.so").write_bytes(b"code")
        binary.chmod(mode)
        os.utime(binary, (seconds, seconds))
        monkeypatch.setenv("SOURCE_DATE_EPOCH", str(seconds))
        wheels.append(pack_artifact(artifact, folder, folder))
    assert wheels[0].read_bytes() == wheels[1].read_bytes()
    assert wheels[0].name == artifact.wheel_filename
    check_wheel(wheels[0], Record(artifact, describe_wheel(wheels[0])))
    assert read_with_hashes(wheels[0])[f"{artifact.folder_in_wheel}/{op}.so"] == b"code"
    assert email.message_from_bytes(wheel_metadata(wheels[0]))["Name"] == artifact.project


def test_our_own_wheel_has_our_requirements_and_our_command(tmp_path):
    with WheelFile(file := pack_own_wheel(tmp_path)) as wheel:
        wheel.extractall(tmp_path / "site")
    [packed], installed = metadata.distributions(path=[str(tmp_path / "site")]), metadata.distribution("dsprebuild")
    assert packed.requires == installed.requires
    assert list(packed.entry_points) == list(installed.entry_points)
    assert "dsprebuild_hook.pth" in read_with_hashes(file)
