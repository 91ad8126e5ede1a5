"""S3 on a server that checks signatures, and that we did not write. It needs `weed` on the PATH."""

import contextlib
import json
import shutil
import socket
import subprocess
import time

import pytest
from remoting import COUNT, assert_whole, epoch, opened, write_data, write_shard

from pyshard import ShardError
from seams import main

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")

KEYS = {"access_key_id": "reader", "secret_access_key": "dummy"}


def identity(name, *actions):
    return {
        "name": name,
        "actions": actions,
        "credentials": [{"accessKey": name, "secretKey": "dummy"}],
    }


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory, authority):
    """Its two endpoints, and a client that may write. The shards are in data/set/."""
    pytest.importorskip("obstore")
    boto3, botocore = pytest.importorskip("boto3"), pytest.importorskip("botocore")
    folder = tmp_path_factory.mktemp("seaweed")
    identities = [identity("owner", "Admin"), identity("reader", "Read", "List")]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    with contextlib.ExitStack() as stack:
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in [*names, "s3.port.https"]
        }
    certificate = authority[0].with_name("server.pem")
    options = {
        **ports,
        **{"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"},
        **{"master.volumeSizeLimitMB": 64, "volume.minFreeSpace": 0, "master.peers": "none"},
        **{"s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0},
        **{"s3.cert.file": certificate, "s3.key.file": certificate},
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    plain, secure = (
        f"http://127.0.0.1:{ports['s3.port']}",
        f"https://127.0.0.1:{ports['s3.port.https']}",
    )
    config = botocore.config.Config(signature_version="s3v4", retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": "owner", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", "us-east-1", endpoint_url=plain, config=config, **keys)
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            while True:
                assert process.poll() is None, (folder / "log").read_text()
                with contextlib.suppress(botocore.exceptions.EndpointConnectionError):
                    client.create_bucket(Bucket="data")
                    break
                time.sleep(0.2)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PYSHARD_CACHE_DIR", str(folder / "cache"))
                write_data(folder / "set")
            for path in filter(lambda path: path.is_file(), (folder / "set").rglob("*")):
                key = str(path.relative_to(folder))
                client.put_object(Bucket="data", Key=key, Body=path.read_bytes())
            yield plain, secure, client
        finally:
            process.kill()


@pytest.mark.parametrize("shards", ["set", "**/[0-5].tar", "set/{0..5}.tar", "set/index"])
def test_an_epoch(seaweed, shards):
    assert_whole(opened(f"s3://data/{shards}", endpoint=seaweed[0], **KEYS))


def test_tls_by_a_profile(seaweed, authority, tmp_path):
    with pytest.raises(ShardError, match="certificate is not trusted"):
        opened("s3://data/set", endpoint=seaweed[1], **KEYS)
    (folder := tmp_path / "home" / ".aws").mkdir(parents=True)
    settings = {f"aws_{name}": value for name, value in KEYS.items()}
    settings |= {"endpoint_url": seaweed[1], "ca_bundle": authority[0]}
    lines = (f"{name} = {value}\n" for name, value in settings.items())
    (folder / "config").write_text("".join(["[default]\n", *lines]))
    assert_whole(opened("s3://data/set"))


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({**KEYS, "secret_access_key": "wrong"}, "SignatureDoesNotMatch"),
        ({**KEYS, "access_key_id": "stranger"}, "InvalidAccessKeyId"),
        ({"skip_signature": True}, "AccessDenied"),
    ],
)
def test_a_refusal_gives_the_servers_code(seaweed, options, code):
    with pytest.raises(ShardError, match=rf"403 Forbidden \({code}\)"):
        opened("s3://data/set/0.tar", endpoint=seaweed[0], **options)


def test_odd_keys_in_parts_and_by_signed_urls(seaweed, tmp_path):
    endpoint, _, client = seaweed
    key = {"Bucket": "data", "Key": "odd/a b+c%20é=.tar"}
    upload = {**key, "UploadId": client.create_multipart_upload(**key)["UploadId"]}
    content = write_shard(tmp_path / "a.tar", 0).read_bytes()
    part = {
        "PartNumber": 1,
        "ETag": client.upload_part(**upload, PartNumber=1, Body=content)["ETag"],
    }
    client.complete_multipart_upload(**upload, MultipartUpload={"Parts": [part]})
    dataset = opened("s3://data/odd/", endpoint=endpoint, **KEYS)
    assert epoch(dataset) == epoch(opened(client.generate_presigned_url("get_object", key)))
    client.put_object(**key, Body=write_shard(tmp_path / "a.tar", 0, salt=1).read_bytes())
    with pytest.raises(ShardError, match="has changed"):
        epoch(dataset)


def test_a_local_index_of_a_bucket_that_we_may_only_read(seaweed, tmp_path):
    options = {"endpoint": seaweed[0], **KEYS}
    arguments = [f"--storage-option={name}={value}" for name, value in options.items()]
    assert main(["index", "s3://data/set", "--out", str(tmp_path / "out"), *arguments]) == 0
    assert_whole(opened(tmp_path / "out", tmp_path / "empty", **options))
    assert len(opened(tmp_path / "out", **options)) == COUNT
