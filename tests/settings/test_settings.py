import codecs
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsprebuild.errors import UsageError
from dsprebuild.settings import PARSERS, Settings, environment_file, load_settings, merge_settings
from dsprebuild.settings.editing import write_settings
from support.processes import dsprebuild

TEXT = '# Les opérations\ncache = "/shared/ops"\non_miss = "jit"\n'


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return file


def read(tmp_path, text):
    return merge_settings({}, {}, [write(tmp_path / "config.toml", text)])


def test_every_setting_has_a_parser():
    assert set(PARSERS) == set(Settings._fields) - {"origins", "token_home", "inherits_keys", "loaded_for"}


def test_a_flag_beats_a_variable_beats_each_file_in_turn(tmp_path, monkeypatch):
    write(tmp_path / "config/dsprebuild/config.toml", 'cache = "/user"\ntimeout = 4\nlog = "info"\non_miss = "jit"')
    write(environment_file(tmp_path), 'cache = "/environment"\ntimeout = 3\non_miss = "build"')
    monkeypatch.setenv("DSPREBUILD_CONFIG", str(write(tmp_path / "named.toml", 'cache = "/named"\ntimeout = 2')))
    monkeypatch.setenv("DSPREBUILD_CACHE", "/variable")
    found = load_settings(tmp_path)
    assert (found.cache, found.timeout, found.on_miss, found.log) == ("/variable", 2, "build", "info")
    assert found.origins["on_miss"] == str(environment_file(tmp_path))
    assert load_settings(tmp_path, cache="/flag").cache == "/flag"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        'Version = 1\nCACHE = " /shared/ops "\nOn-Miss = "JIT"',
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, saved):
    found = read(tmp_path, saved)
    assert (found.cache, found.on_miss) == ("/shared/ops", "jit")


def test_paths_are_relative_to_their_file_and_may_name_the_node(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "n7")
    found = read(tmp_path, 'trusted_keys = ["keys/a.pub"]\nstore = "/local/{node}"')
    assert (found.trusted_keys, found.store) == ((tmp_path / "keys/a.pub",), Path("/local/n7"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('cahce = "/x"', "'cahce'. Did you mean 'cache'"),
        ("cache = 3", "'cache' must"),
        ('cache = "ops.example.org:8080"', "looks like an address"),
        ('cache = "https//ops.example.org"', "looks like an address"),
        ('on_miss = "biuld"', "Did you mean 'build'?"),
        ('timeout = "nan"', "'timeout' must"),
        ("\ncache = /x", "line 2"),
        ('cache = "a"\nCache = "b"', "set twice"),
        ("version = 2", "upgrade dsprebuild"),
        (b"\n# caf\xe9", "line 2: this is not UTF-8"),
        pytest.param("cache = " + "[" * 10**5, "nested", id="deep"),
        ("trusted_keys = []", "'trusted_keys' is empty"),
        ('trusted_key = ["a.pub"]', "Did you mean 'trusted_keys'?"),
        ('public_keys = ["a.pub"]', "unknown key 'public_keys'"),
        ('[tool]\ntrusted_keys = ["a.pub"]', "unknown key 'tool'"),
        pytest.param("a." * 15_000 + "a = 1", "over 32 parts", id="dotted"),
        pytest.param("x = {" + '"a" . ' * 15_000 + "a = 1}", "over 32 parts", id="quoted and dotted"),
        pytest.param("#" * 2**21, "1 MiB", id="large"),
    ],
)
def test_a_mistake_gives_the_file_and_the_place(tmp_path, text, message):
    with pytest.raises(UsageError) as caught:
        read(tmp_path, text)
    assert str(tmp_path / "config.toml") in str(caught.value)
    assert message in str(caught.value)


def test_a_variable_that_is_not_set_stops_only_those_who_need_it(tmp_path):
    found = read(tmp_path, 'cache = "$NO_SUCH_VARIABLE/ops"\nstore = "${NO_SUCH_VARIABLE}/ops"')
    assert (found.cache, found.store) == ("$NO_SUCH_VARIABLE/ops", None)


@pytest.mark.parametrize(
    "name", ["prefetch_depth", "cache_ttl", "fallback", "on_kernel_miss", "report_loads", "rocm_mirror"]
)
def test_a_setting_of_a_later_release_is_passed_over_with_a_warning(tmp_path, capsys, name):
    assert read(tmp_path, f"version = 1\n{name} = 2\n{TEXT}").cache == "/shared/ops"
    assert f"setting {name!r}" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["", " ", ",", ":"])
def test_a_variable_with_no_keys_in_it_is_an_error(value):
    with pytest.raises(UsageError, match=r"DSPREBUILD_TRUSTED_KEYS.* (is empty|must be)"):
        merge_settings({}, {"DSPREBUILD_TRUSTED_KEYS": value}, [])


def test_an_empty_name_for_the_file_is_an_error(monkeypatch):
    monkeypatch.setenv("DSPREBUILD_CONFIG", "")
    with pytest.raises(UsageError, match="DSPREBUILD_CONFIG is empty"):
        load_settings(None)


def test_the_server_does_not_start_with_empty_keys(tmp_path):
    assert "is empty" in dsprebuild("serve", "--port=0", "--trusted-keys", "", status=2, timeout=120).stderr


@pytest.mark.parametrize("link", ["etc/dsprebuild/config.toml", "etc/dsprebuild", "etc", "config/dsprebuild", "config"])
def test_a_dangling_link_may_hide_keys_and_so_is_an_error(tmp_path, link):
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "not-mounted")
    with pytest.raises(UsageError, match=r"Cannot read .*config\.toml"):
        load_settings(tmp_path)


@pytest.mark.parametrize(
    ("closed", "is_error"),
    [
        ("etc/dsprebuild", True),
        ("etc", True),
        ("home/.config/dsprebuild", True),
        ("home/.config", True),
        ("home", False),
    ],
)
def test_a_closed_folder_may_hide_keys_unless_it_is_anothers_home(as_root, shared, monkeypatch, closed, is_error):
    prefix = Path(tempfile.mkdtemp(dir=shared))
    (prefix / closed).mkdir(0o700, parents=True)
    prefix.chmod(0o755)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(prefix / "home/.config"))
    os.seteuid(54321)
    try:
        with pytest.raises(UsageError, match="Permission denied") if is_error else nullcontext():
            assert load_settings(prefix).trusted_keys == ()
    finally:
        os.seteuid(0)


def test_a_token_is_never_quoted():
    with pytest.raises(UsageError) as caught:
        merge_settings({}, {"DSPREBUILD_TOKEN": "two words"}, [])
    assert "words" not in str(caught.value)
    assert "hunter2" not in repr(merge_settings({"token": "hunter2"}, {}, []))


def test_init_changes_only_what_it_is_given(tmp_path):
    file = write(
        tmp_path / "config.toml", '# ours\r\nCACHE = "/old"  # see the wiki\r\ntrusted-keys = [\r\n"a",\r\n]\r\n'
    )
    dsprebuild("init", "--file", file, "--cache", "ops", "--store", "/local/{node}", cwd=tmp_path)
    assert file.read_text() == (
        f'# ours\nCACHE = "{tmp_path}/ops"  # see the wiki\ntrusted-keys = [\n"a",\n]\nstore = "/local/{{node}}"\n'
    )


def test_init_writes_for_every_user_and_saves_no_password_unasked(tmp_path):
    file = tmp_path / "etc/config.toml"
    dsprebuild("init", "--file", file, variables={"DSPREBUILD_CACHE": "https://me:hunter2@ops.example"}, umask=0o077)
    assert [path.stat().st_mode & 0o777 for path in (file.parent, file)] == [0o755, 0o644]
    assert "ops.example" not in file.read_text()


def test_init_does_not_change_the_cache_that_jobs_use(tmp_path):
    file, nothing = tmp_path / "etc/config.toml", {"DSPREBUILD_CACHE": None}
    dsprebuild("init", "--file", file, "--on-miss", "jit", variables=nothing)
    write(tmp_path / "config/dsprebuild/config.toml", 'cache = "http://me:hunter2@127.0.0.1:9"')
    dsprebuild("init", "--file", file, "--on-miss", "jit", variables=nothing)
    dsprebuild("init", "--file", file, "--on-miss", "jit")
    assert "cache" not in file.read_text()


def test_init_saves_a_cache_that_only_the_variable_names(tmp_path):
    dsprebuild("init", "--file", tmp_path / "config.toml")
    assert f'cache = "{tmp_path}/cache"' in (tmp_path / "config.toml").read_text()


def test_init_changes_a_file_that_is_linked_from_another_filesystem(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        (tmp_path / "config.toml").symlink_to(write(Path(other, "real.toml"), TEXT))
        dsprebuild("init", "--file", tmp_path / "config.toml", "--on-miss", "build")
        assert Path(other, "real.toml").read_text() == TEXT.replace("jit", "build")
    assert (tmp_path / "config.toml").is_symlink()


def test_init_leaves_the_stores_variables_to_each_user_and_the_file_to_its_owner(tmp_path):
    file = write(tmp_path / "config.toml", TEXT)
    os.chown(file, 1234, 5678)
    variables = {"USER": "root", "OPS": "https://ops.example"}
    dsprebuild("init", "--file", file, "--store", "/local/$USER", "--cache", "$OPS", "--no-check", variables=variables)
    assert 'store = "/local/$USER"' in file.read_text() and 'cache = "https://ops.example"' in file.read_text()
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)


def test_a_public_key_is_for_every_user_whatever_the_umask(tmp_path):
    dsprebuild("keygen", tmp_path / "site", umask=0o077)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("site", "site.pub")] == [0o600, 0o644]


@pytest.mark.parametrize("words", ["build --fleet", "status --python", "copy", "doctor --log", "gc --cache"])
def test_shells_complete_file_names(words):
    typed = {"COMP_WORDS": f"dsprebuild {words} ", "COMP_CWORD": len(words.split()) + 1}
    assert dsprebuild(variables={"_DSPREBUILD_COMPLETE": "bash_complete", **typed}).stdout == "file,\n"


def test_init_repairs_a_wrong_value(tmp_path):
    file = write(tmp_path / "config/dsprebuild/config.toml", TEXT.replace("jit", "jti"))
    dsprebuild("init", "--file", file, "--on-miss", "jit")
    assert file.read_text() == TEXT


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--on-miss=jitt", "Did you mean 'jit'"),
        ("--cache=ftp://host/ops", "not a cache location"),
        ("--cache=s3:/bucket", "two slashes"),
        ("--cache=$NO_SUCH_VARIABLE/ops", "with $NO_SUCH_VARIABLE"),
        ("--cache=s3://", "needs a bucket"),
        ("--cache=https://host/ops?key=1", "takes no ?query"),
        ("--trusted-keys=nothing.pub", "Cannot read"),
        ("--trusted-keys=", "is empty"),
    ],
)
def test_init_leaves_a_file_alone_when_a_value_is_wrong(tmp_path, flag, message):
    file = write(tmp_path / "config.toml", TEXT)
    assert message in dsprebuild("init", "--file", file, flag, status=2).stderr
    assert file.read_text() == TEXT


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(name=st.text().filter(str.isprintable))
def test_what_init_writes_reads_back(tmp_path, name):
    write_settings(tmp_path / "config.toml", {"cache": f"https://host/{name}x"})
    assert merge_settings({}, {}, [tmp_path / "config.toml"]).cache == f"https://host/{name}x"
