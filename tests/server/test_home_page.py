"""The home page, in a real browser."""

import shlex
import shutil
import sys
from urllib.parse import urlencode

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher, describe_wheel
from dsprebuild.cache.vouching import hook_message
from dsprebuild.misses.inbox import open_inbox
from dsprebuild.model.manifest import Artifact
from dsprebuild.model.trust import public_key_of, signatures_on
from dsprebuild_server.home import PAGE_SIZE, Query, read_coverage
from dsprebuild_server.requirements import Release, wheels_of
from support.artifacts import STACK, make_artifact, make_wheel, open_cache, publish
from support.misses import fail, make_report
from support.processes import run
from support.pure import needs
from support.server import serving

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;{{7*7}}"
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    needs("a browser")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Any dialog, script error or breach of the page's own security policy fails the test."""
    page, complaints = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.set_default_timeout(120_000)
    for event in ("console", "dialog", "pageerror"):
        page.on(event, lambda complaint: complaints.append(complaint))
    yield page
    page.context.close()
    assert not complaints


def projects_at(url):
    return {line.partition("@")[0] for line in requests.get(url).text.splitlines()}


def test_coverage_filter_and_install_line(site, page, tmp_path, hook_wheel):
    cache, cpu_only = site.cache, STACK._replace(torch="2.13.0+cpu", cuda="")
    kept = [publish(cache, tmp_path, arch=arch) for arch in ("10.0", "8.0")]
    kept.append(publish(cache, tmp_path, "cpu_adam", cpu=3, checks=("loaded", "ran fp32")))
    Publisher(cache).revoke(publish(cache, tmp_path, arch="7.0"))
    publish(cache, tmp_path, "async_io", stack=cpu_only, accelerator="cpu")
    Publisher(cache).publish_hook(hook_wheel)

    page.goto(site.url)
    section = page.locator(".environment", has_text="torch 2.5.1+cu124")
    expect(section.locator(".chip")).to_have_text(["x86-64-v3", "GPU 8.0", "GPU 10.0"])
    expect(section.locator("tbody tr")).to_contain_text(["ran fp32", "loaded, not run"])

    section.locator("summary").click()
    section.get_by_role("button").click()
    page.get_by_text("Copied").wait_for()
    copied = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert copied == ["pip", "install", "-r", f"{site.url}/pins/{STACK.key}/cuda-0.15.4.txt"]
    assert projects_at(copied[-1]) == {"dsprebuild", *(record.wheel.project for record in kept)}

    page.get_by_label("Filter").fill("CU124 gpu")
    expect(page.locator("tbody th:visible")).to_have_text(["fused_adam"])
    page.get_by_label("Filter").fill("no such op")
    expect(page.get_by_text("No build matches")).to_be_visible()

    page.get_by_label("Filter").fill("")
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_markup_in_a_manifest_shows_as_text(site, page, tmp_path):
    environment = STACK._replace(torch=MARKUP, cuda=MARKUP, torch_build="<b>x</b>")
    publish(site.cache, tmp_path, "marked", stack=environment, version=MARKUP, checks=(f"ran {MARKUP}",))
    page.goto(site.url)
    section = page.locator(".environment", has_text="marked")
    assert section.inner_text().count(MARKUP) == 4
    assert section.locator("img, script, b").count() == 0


def test_a_large_cache_is_paged_and_a_search_reaches_every_page(page, tmp_path):
    cache, total = open_cache(tmp_path / "cache"), 2 * PAGE_SIZE + 1
    for minor in range(total):
        publish(cache, tmp_path, "cpu_adam" if minor else "rare", stack=STACK._replace(torch=f"2.{minor}"))
    with serving(tmp_path / "cache") as url:
        page.goto(url)
        expect(page.locator(".environment")).to_have_count(PAGE_SIZE)
        expect(page.locator(".environment h2").first).to_contain_text(f"torch 2.{total - 1} ")
        page.get_by_role("link", name="Next").click()
        expect(page.get_by_label("Pages")).to_contain_text(f"{PAGE_SIZE + 1} to {2 * PAGE_SIZE} of {total}")

        page.get_by_label("Filter").fill("RARE cp311")
        expect(page.get_by_text("No build matches on this page")).to_be_visible()
        page.get_by_role("button", name="Search all").click()
        expect(page.locator("tbody th:visible")).to_have_text(["rare"])

        page.goto(f"{url}/?{urlencode({'q': MARKUP, 'start': -1})}", wait_until="commit")
        expect(page.get_by_text("No build matches")).to_be_visible()
        expect(page.get_by_label("Filter")).to_have_value(MARKUP)
        page.goto("about:blank")


def test_behind_a_proxy_with_a_damaged_index(tmp_path, hook_wheel):
    cache = open_cache(tmp_path / "cache")
    for op in ("cpu_adam", "fused_adam"):
        publish(cache, tmp_path, op)
    cache.storage.write(layout.op_index(STACK.key, "cpu_adam"), b"{")
    with serving(tmp_path / "cache", "--public-url", "https://ops.example.org/team/") as url:
        assert "/pins/" not in requests.get(url).text
        Publisher(cache).publish_hook(hook_wheel)
        text = requests.get(url).text
    assert f"pip install -r https://ops.example.org/team/pins/{STACK.key}/cuda-0.15.4.txt" in text
    assert "read: cpu_adam" in text
    assert ">fused_adam<" in text


def test_only_trusted_builds_are_offered_and_a_damaged_environment_is_named(tmp_path, hook_wheel):
    cache, other = open_cache(tmp_path / "cache"), STACK._replace(torch="2.6.0")
    keys = [bytes([number]) * 32 for number in range(2)]
    wheel = describe_wheel(hook_wheel)
    signatures = {name: each for key in keys for name, each in signatures_on(hook_message(wheel), key).items()}
    Publisher(cache).add_hook(wheel, {"signatures": signatures}, hook_wheel)
    records = [publish(cache, tmp_path, key=key) for key in keys]
    publish(cache, tmp_path, stack=other)
    cache.storage.write(layout.ops_index(other.key), b"{")
    for key, record in zip(keys, records, strict=True):
        [section], unreadable, *_ = read_coverage(cache, [public_key_of(key)], Query())
        assert (section.builds, unreadable) == (1, [other.key])
        assert wheels_of(cache, [public_key_of(key)], Release.of(record))[1:] == [record.wheel]


def test_each_release_has_a_line_that_pip_installs(page, tmp_path, hook_wheel):
    cache = open_cache(tmp_path / "cache")
    Publisher(cache).publish_hook(hook_wheel)
    environment = STACK._replace(python=f"cp3{sys.version_info.minor}")

    def publish_for(release, op, **inputs):
        manifest = make_artifact(op, stack=environment, version=release).manifest
        artifact = Artifact.of(manifest._replace(identity=manifest.identity._replace(inputs=inputs)))
        record, file = make_wheel(tmp_path, artifact)
        Publisher(cache).publish(record, file)
        return record.wheel.project

    old = {publish_for("0.19.9", op, builder="old") for op in ("cpu_adam", "fused_adam")}
    unchanged, new = publish_for("0.20.2", "async_io", builder="new"), publish_for("0.20.3", "cpu_adam", builder="new")
    with serving(tmp_path / "cache") as url:
        page.goto(url)
        helper = publish(cache, tmp_path, "triton_helper", stack=environment._replace(provider="triton")).wheel.project
        titles = [f"DeepSpeed {release} with torch" for release in ("0.20.3", "0.20.2", "0.19.9")]
        expect(page.locator(".environment h2")).to_contain_text(titles)
        newest, _, oldest = (line.split()[-1] for line in page.get_by_label("Install line").all_text_contents())
        assert projects_at(oldest) == {"dsprebuild", helper, *old}
        run(sys.executable, "-m", "pip", "install", "--no-index", "--target", tmp_path / "target", "-r", newest)
        assert requests.get(newest.replace("0.20.3", "0.1")).status_code == 404
    installed = {each.name.partition("-")[0].replace("_", "-") for each in (tmp_path / "target").glob("*.dist-info")}
    assert installed == {"dsprebuild", helper, new, unchanged}


@pytest.mark.parametrize("width", [1280, 380])
def test_misses_show_with_their_state_and_their_markup_as_text(page, tmp_path, width):
    cache = open_cache(tmp_path / "cache")
    publish(cache, tmp_path, "cpu_adam")
    marked = dict.fromkeys(["version", "cpu", "reason", "host"], MARKUP)
    reports = [
        make_report("fused_adam", times=40),
        make_report("cpu_adam", times=30),
        make_report("quantizer", times=20),
    ]
    reports.append(make_report("marked", stack=STACK._replace(torch=MARKUP), gpus=("<b>x</b>",), **marked))
    for report in reports:
        open_inbox(cache.storage).add(report)
    fail(cache, reports[2], f"op.cpp:1: error: {MARKUP}", log=f"/logs/{MARKUP}")
    page.set_viewport_size({"width": width, "height": 800})
    with serving(tmp_path / "cache") as url:
        page.goto(url)
    expect(page.get_by_text("3 ops that nodes missed are not built yet.")).to_be_visible()
    expect(page.locator(".state")).to_have_text(["missing", "failed", "missing", "built"])
    for summary in page.locator(".miss > summary:visible").all():
        summary.click()
    wanted, failed, hostile, _ = page.locator(".miss").all()
    expect(wanted).to_contain_text("40 reports, ")
    expect(wanted.locator("pre")).to_contain_text("dsprebuild build --ops fused_adam --arch '8.0' --cpu x86-64-v3")
    assert (failed.inner_text().count(MARKUP), hostile.inner_text().count(MARKUP)) == (2, 5)
    expect(hostile).to_contain_text("No build can cure this.")
    assert page.locator("#misses").locator("img, script, b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
