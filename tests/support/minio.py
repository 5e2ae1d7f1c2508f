"""A real S3 server on loopback.

with minio(tmp_path / "minio") as s3:
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)  # or give `s3.variables` to a process
    location = s3.bucket() + "/any/prefix"
"""

import json
import os
import subprocess
import time
import urllib.request
from contextlib import closing, contextmanager

import boto3

import lab
from support.processes import free_port, start

ACCESS_KEY, SECRET_KEY = "dummy", "dummy-secret"  # those that conftest.py gives every test


class Minio:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.session.Session(ACCESS_KEY, SECRET_KEY).client("s3", endpoint_url=endpoint)

    def bucket(self, *, public=False):
        """A new bucket, as `s3://NAME`. Anyone may get the files of a public one, but not list them."""
        name = f"ops-{os.urandom(4).hex()}"
        self.client.create_bucket(Bucket=name)
        if public:
            rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{name}/*"}
            policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
            self.client.put_bucket_policy(Bucket=name, Policy=policy)
        return f"s3://{name}"

    def http_url(self, location):
        return location.replace("s3://", f"{self.endpoint}/")


@contextmanager
def minio(folder):
    """Keeps its data and its log in `folder`."""
    (folder / "data").mkdir(parents=True)
    address = f"127.0.0.1:{free_port()}"
    program = lab.conda_package("minio-server") / "bin/minio"
    command = [program, "server", folder / "data", "--address", address, "--certs-dir", folder / "certs"]
    variables = dict.fromkeys(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off")
    variables |= {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    with (
        (folder / "log").open("w") as log,
        start(*command, variables=variables, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        try:
            wait_until_it_answers(f"http://{address}/minio/health/cluster", process, folder / "log")
            server = Minio(f"http://{address}")
            with closing(server.client):
                yield server
        finally:
            process.kill()


def wait_until_it_answers(url, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10):
                return
        except OSError as error:
            getattr(error, "close", lambda: None)()
            time.sleep(0.05)
    raise AssertionError(f"{url} never answered:\n{log.read_text()}")
