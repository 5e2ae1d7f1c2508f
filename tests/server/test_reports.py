"""The server takes reports of misses from whoever may read, within limits."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from dsprebuild.misses.inbox import open_inbox
from dsprebuild_server.reports import MISSES_OF_A_CLIENT
from support.artifacts import STACK, open_cache, publish
from support.misses import make_report
from support.server import serving

FIELDS = json.loads(make_report().dump())


def post(url, data, content_type="application/json", **headers):
    return requests.post(
        f"{url}/misses", data, headers={"Content-Type": content_type, **headers}, timeout=60
    ).status_code


def samples(site, name):
    families = text_string_to_metric_families(site.get("metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == f"dsprebuild_{name}"]


def test_many_nodes_make_one_row_which_the_metrics_and_the_log_show(site, tmp_path):
    report = make_report(stack=STACK._replace(torch='2.5"\\{x}'), last=1)
    with ThreadPoolExecutor(20) as nodes:
        assert set(nodes.map(lambda _: post(site.url, report.dump()), range(100))) == {200}
    assert len(list((site.root / "misses").iterdir())) == 1
    assert site.metric('dsprebuild_misses_total{kind="op"}') == 100
    [count], [last], [info] = (
        samples(site, f"miss_{name}") for name in ("reports", "last_seen_timestamp_seconds", "info")
    )
    assert (count.labels["op"], count.labels["hardware"], count.value) == ("fused_adam", "GPU 8.0, x86-64-v3", 100)
    assert count.labels["environment"] == 'DeepSpeed 0.15.4, torch 2.5"\\{x} on cp311'
    assert last.value > 10**9  # by the server's clock
    assert info.labels["command"].startswith("dsprebuild build --ops fused_adam") and info.labels["state"] == "missing"
    assert "127.0.0.1 missed fused_adam (GPU 8.0, x86-64-v3) for DeepSpeed 0.15.4" in site.server.log.read_text()

    assert [each.value for each in samples(site, "miss_built")] == [0]
    publish(site.cache, tmp_path, stack=report.stack, arch="8.0")
    assert [each.value for each in samples(site, "miss_built")] == [1]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 422),
        (b"[" * 4000, 422),
        (json.dumps(FIELDS | {"format": 2}), 422),
        (json.dumps(FIELDS | {"op": "../../x"}), 422),
        (json.dumps(FIELDS | {"reason": "\x1b[2J"}), 422),
        (json.dumps(FIELDS | {"count": -5}), 422),
        (json.dumps(FIELDS | {"more": "x" * 5000}), 413),
    ],
    ids=range(7),
)
def test_a_malformed_report_changes_nothing(site, body, status):
    before = site.files()
    assert post(site.url, body) == status
    assert post(site.url, make_report().dump(), "text/plain") == 415
    assert site.put("misses/000.json", make_report().dump()).status_code == 400
    assert site.files() == before


def test_a_flood_of_different_misses_is_refused(tmp_path):
    publish(open_cache(tmp_path / "cache"), tmp_path)
    flood = [make_report(f"op{number}").dump() for number in range(4 * MISSES_OF_A_CLIENT)]
    with serving(tmp_path / "cache") as url, ThreadPoolExecutor(20) as clients:
        statuses = list(clients.map(lambda body: post(url, body), flood))
    assert set(statuses) == {200, 429}
    assert len(list((tmp_path / "cache/misses").iterdir())) <= statuses.count(200)


def test_a_private_server_asks_for_a_read_token_and_reports_can_be_switched_off(tmp_path):
    body, token = make_report().dump(), {"Authorization": "Bearer reader"}
    with serving(tmp_path / "cache", variables={"DSPREBUILD_READ_TOKENS": "reader"}) as url:
        assert [post(url, body), requests.get(f"{url}/misses").status_code, post(url, body, **token)] == [401, 401, 200]
    with serving(tmp_path / "cache", variables={"DSPREBUILD_REPORT_MISSES": "0"}) as url:
        assert post(url, body) == 405
        assert [report.times for report in open_inbox(open_cache(url).storage).reports()] == [1]
