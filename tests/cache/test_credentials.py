"""Which server gets which secret."""

import base64

import pytest

from dsprebuild.cache.chain import open_chain
from dsprebuild.settings import load_settings
from support.faults import faulty_server


@pytest.fixture
def servers(cache, publish, tmp_path, monkeypatch):
    """The site's cache, which its file names along with a token, and another."""
    publish(cache)
    with faulty_server(cache.storage.root) as ours, faulty_server(cache.storage.root) as other:
        (tmp_path / "site.toml").write_text(f'cache = "{ours.url}"\ntoken = "of-the-site"')
        monkeypatch.setenv("DSPREBUILD_CONFIG", str(tmp_path / "site.toml"))
        monkeypatch.delenv("DSPREBUILD_CACHE", raising=False)
        yield ours, other


def seen_by(server):
    return {headers["Authorization"] for _, headers in server.requests}


def write_user_file(tmp_path, text):
    (tmp_path / "config/dsprebuild").mkdir(parents=True)
    (tmp_path / "config/dsprebuild/config.toml").write_text(text)


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_token_from_a_file_goes_only_to_the_cache_that_the_files_name(servers, command, tmp_path, is_apart):
    ours, other = servers
    if is_apart:
        (tmp_path / "site.toml").write_text(f'cache = "{ours.url}"')
        write_user_file(tmp_path, 'token = "of-the-site"')
    command("list")
    command("list", "--cache", f"{ours.url}/")
    command("copy", other.url, tmp_path / "usb")
    assert (seen_by(ours), seen_by(other)) == ({"Bearer of-the-site"}, {None})
    other.fail(403, below="")
    assert "goes only" in command("list", "--cache", other.url, status=1).stderr


def test_a_stronger_file_does_not_divert_the_token(servers, command, tmp_path):
    write_user_file(tmp_path, (tmp_path / "site.toml").read_text())
    (tmp_path / "site.toml").write_text(f'cache = "{servers[1].url}"')
    command("list")
    assert seen_by(servers[1]) == {None}


def test_a_copy_from_the_sites_cache_to_another_server_keeps_the_token_at_home(servers, command):
    ours, other = servers
    command("copy", ours.url, other.url, status=1)  # which takes no uploads
    assert seen_by(ours) == {"Bearer of-the-site"} and seen_by(other) <= {None}


def test_the_variable_goes_to_the_cache_that_is_named(servers, command, monkeypatch):
    monkeypatch.setenv("DSPREBUILD_TOKEN", "mine")
    command("list", "--cache", servers[1].url)
    assert seen_by(servers[1]) == {"Bearer mine"}


@pytest.mark.parametrize(("written", "meant"), [("pw", "pw"), ("€", "€"), ("%E2%82%AC%40", "€@")])
def test_credentials_in_the_url_win(servers, command, tmp_path, monkeypatch, written, meant):
    monkeypatch.setenv("DSPREBUILD_TOKEN", "mine")
    command("copy", servers[1].url.replace("//", f"//guest:{written}@"), tmp_path / "usb")
    assert seen_by(servers[1]) == {"Basic " + base64.b64encode(f"guest:{meant}".encode()).decode()}


def test_a_redirect_takes_the_token_to_no_other_server(servers, tmp_path, monkeypatch):
    ours, other = servers
    ours.fail("redirect", below="", times=1)
    ours.elsewhere = f"{other.url}/dsprebuild.json"
    assert open_chain(load_settings(None)).exists()
    assert (seen_by(ours), seen_by(other)) == ({"Bearer of-the-site"}, {None})

    ours.fail("redirect", below="", times=2)
    ours.elsewhere = "/dsprebuild.json"
    assert open_chain(load_settings(None)).exists()
    assert [headers["Authorization"] for _, headers in ours.requests] == ["Bearer of-the-site"] * 4

    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    ours.fail("redirect", below="", times=1)
    ours.elsewhere = f"{other.url}/dsprebuild.json"
    assert open_chain(load_settings(None)).exists()
    assert (seen_by(ours), seen_by(other)) == ({"Bearer of-the-site"}, {None, "Basic bWU6cHc="})


def test_a_password_in_netrc_that_cannot_be_sent(servers, command, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password €", "utf-8")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert "Use ASCII there" in command("list", "--cache", servers[1].url, status=2).stderr


@pytest.mark.parametrize("location", ["file:///x%00y", "file://localhost/x%0Ay"])
def test_a_file_url_that_names_no_folder(command, location):
    assert "cache location" in command("list", "--cache", location, status=2).stderr
