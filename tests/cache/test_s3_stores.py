"""What other S3 stores do differently. MinIO keeps the files, and a stand-in answers where another would differ."""

import io
from urllib.parse import urlsplit

import pytest
import requests
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from dsprebuild.cache import layout
from dsprebuild.cache.storage.s3_client import new_client, new_session
from dsprebuild.errors import ForbiddenError
from support.artifacts import listed_in, open_cache
from support.processes import free_port

PATH = "builds/key/1.json"


def answer(status, code="", **headers):
    body = f"<Error><Code>{code}</Code></Error>".encode() if code else b""
    return AWSResponse("", status, headers, HTTPResponse(io.BytesIO(body), preload_content=False))


@pytest.fixture
def intercept(monkeypatch):
    """Has every new client show its requests to a function, which may answer in the store's place."""

    def install(operation, stand_in):
        def make(*arguments):
            client = new_client(*arguments)
            client.s3.meta.events.register(f"before-send.s3.{operation}", lambda request, **_: stand_in(request))
            return client

        monkeypatch.setattr("dsprebuild.cache.storage.s3.new_client", make)

    return install


@pytest.mark.parametrize(("refused_start", "expected"), [(b'"', ["quoted", "bare"]), (b"", ["quoted", "bare", "none"])])
def test_the_form_of_etag_that_a_store_takes_is_found_once(refused_start, expected, s3, intercept):
    def ceph(request):
        etag = request.headers.get("If-Match")
        forms.append("none" if etag is None else "quoted" if etag.startswith(b'"') else "bare")
        return answer(412, "PreconditionFailed") if etag and etag.startswith(refused_start) else None

    forms, location = [], s3.bucket()
    open_cache(location).storage.write(PATH, b"0")
    intercept("PutObject", ceph)
    storage = open_cache(location).storage
    for _ in range(2):
        storage.update(PATH, lambda current: current + b"+")
    assert storage.read(PATH) == b"0++"
    assert forms == [*expected, expected[-1]]


def test_a_lost_race_does_not_weaken_the_condition(s3):
    def lose(current):
        storage.write(PATH, current + b" theirs")
        return b"ours"

    storage = open_cache(s3.bucket()).storage
    storage.write(PATH, b"first")
    assert not storage.update(PATH, lose) and not storage.update(PATH, lose)
    assert storage.read(PATH) == b"first theirs theirs"


def test_a_store_that_takes_one_write_a_second_is_waited_for(s3, intercept, publish, monkeypatch, capsys):
    """The clock is the sum of the pauses, and other publishers take the index's first four turns."""

    def r2(request):
        if sum(pauses) < free_at.get(request.url, 4 if request.url.endswith("/fused_adam.json") else 0):
            return answer(429, "TooManyRequests")
        free_at[request.url] = sum(pauses) + 1
        return None

    pauses, free_at = [], {}
    intercept("PutObject", r2)
    cache = open_cache(s3.bucket())
    monkeypatch.setattr("time.sleep", pauses.append)
    records = {publish(cache, arch=arch).artifact.id for arch in ("8.0", "9.0")}
    assert {record.artifact.id for record in listed_in(cache)} == records
    assert capsys.readouterr().err.count("how often") == 1
    monkeypatch.setattr("random.uniform", min)
    for data in (b"1", b"2"):
        cache.storage.write(PATH, data)
    assert cache.storage.read(PATH) == b"2" and pauses[-1] > 1


def test_a_gateway_over_a_filesystem_takes_all_but_the_pages_for_pip(s3, intercept, publish, command, capsys):
    intercept(
        "PutObject", lambda request: answer(400, "DirectoryObjectContainsData") if request.url[-1] == "/" else None
    )
    cache = open_cache(location := s3.bucket())
    record = publish(cache)
    assert listed_in(cache) == [record]
    assert capsys.readouterr().err.count("`dsprebuild serve`") == 1
    assert cache.storage.read(layout.page(record.wheel.project))
    command("verify", "--cache", location)
    command("revoke", record.artifact.id, "--cache", location)


def test_only_wheels_may_be_kept_by_a_client(s3, publish):
    record = publish(open_cache(location := s3.bucket(public=True)))
    page, index, *_ = layout.page(record.wheel.project), *layout.indexes_of(record)

    def lifetime(path):
        response = requests.head(f"{s3.http_url(location)}/{requests.utils.quote(path)}")
        assert response.ok
        return response.headers.get("Cache-Control")

    assert {lifetime(path) for path in (page, page.removesuffix("index.html"), index)} == {"no-cache"}
    assert lifetime(layout.wheel(record.wheel)) is None


def test_a_long_listing_is_read_page_by_page(s3):
    storage = open_cache(s3.bucket()).storage
    paths = [f"builds/{name}/1.json" for name in "abcde"]
    for path in paths:
        storage.write(path, b"{}")
    storage._client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    assert [entry.path for entry in storage.files("builds/")] == paths
    assert storage.folders("builds/") == list("abcde")


@pytest.mark.parametrize(
    ("own_region", "status", "region", "host"),
    [
        ("us-east-1", 200, "eu-west-1", "s3.eu-west-1.amazonaws.com"),
        ("us-west-2", 403, "ap-east-1", "s3.ap-east-1.amazonaws.com"),
        ("cn-north-1", 200, "cn-northwest-1", "s3.cn-northwest-1.amazonaws.com.cn"),
        ("us-west-2", 404, "", "s3.us-west-2.amazonaws.com"),
    ],
)
def test_on_aws_pip_gets_the_region_of_the_bucket(own_region, status, region, host, intercept, monkeypatch):
    """Every request is answered in this process. Should one slip past, it meets a proxy's closed port on loopback."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_DEFAULT_REGION", own_region)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "localhost")
    intercept("*", lambda request: answer(status, **{"x-amz-bucket-region": region}))
    assert urlsplit(open_cache("s3://bucket/ops").storage.url)[:3] == ("https", host, "/bucket/ops")


def test_instance_credentials_get_more_time_unless_the_user_chose(monkeypatch, tmp_path):
    def limits(timeout):
        session = new_session(timeout)
        return [session.get_config_variable(f"metadata_service_{name}") for name in ("num_attempts", "timeout")]

    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    assert (limits(10), limits(2)) == ([2, 3], [2, 1])
    (tmp_path / "aws").write_text("[default]\nmetadata_service_timeout = 7\n")
    monkeypatch.setenv("AWS_METADATA_SERVICE_NUM_ATTEMPTS", "1")
    assert limits(10) == [1, 7]


def test_credentials_that_were_missing_are_looked_for_again(s3, monkeypatch, tmp_path):
    location = s3.bucket()
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        storage = open_cache(location).storage
        with pytest.raises(ForbiddenError, match="No valid AWS credentials"):
            storage.read(PATH)
    assert storage.read(PATH) is None
