"""S3 on moto's server; Google Cloud and Azure on a stand-in."""

import logging
import re

import pytest
from remoting import COUNT, PATTERN, assert_whole, epoch, opened, write_data, write_shard

from pyshard import ShardError

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The bucket `data`, with the shards and their index in `set/`, and its client."""
    pytest.importorskip("obstore")
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    keys = {f"aws_{name}": value for name, value in KEYS.items()}
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
    client.create_bucket(Bucket="data")
    folder = tmp_path_factory.mktemp("s3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSHARD_CACHE_DIR", str(folder / "cache"))
        write_data(folder / "set")
    for path in filter(lambda path: path.is_file(), (folder / "set").rglob("*")):
        client.put_object(Bucket="data", Key=str(path.relative_to(folder)), Body=path.read_bytes())
    yield {"endpoint": endpoint, **KEYS}, client
    server.stop()


@pytest.mark.parametrize(
    "shards",
    ["set", "set/", "set/*.tar", "**/[0-5].tar", "s?t/*", f"set/{PATTERN}", "set/index"],
)
def test_every_way_to_name_shards_in_a_bucket(s3, shards):
    dataset = opened(f"s3://data/{shards}", **s3[0])
    assert list(dataset.shard_counts()) == [f"s3://data/set/{n}.tar" for n in range(6)]
    assert dataset[COUNT - 1]["label"] == COUNT - 1


def test_an_epoch_with_credentials_from_the_environment(s3, monkeypatch):
    for name, value in s3[0].items():
        monkeypatch.setenv(
            "AWS_ENDPOINT_URL" if name == "endpoint" else f"AWS_{name.upper()}", value
        )
    assert_whole(opened("s3://data/set/index/pyshard-index.json"))


def test_a_listing_of_several_pages(s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    assert len(s3[1].list_objects_v2(Bucket="data")["Contents"]) == 2
    for shards in ("s3://data/set", "s3://data/**/*.tar"):
        assert len(opened(shards, **s3[0])) == COUNT


def test_an_odd_key_a_signed_url_and_a_new_version(s3, tmp_path):
    options, client = s3
    key = {"Bucket": "data", "Key": "odd/a b+c%20é#.tar"}
    client.put_object(**key, Body=write_shard(tmp_path / "a.tar", 0).read_bytes())
    dataset = opened("s3://data/odd/", **options)
    assert epoch(dataset) == epoch(opened(client.generate_presigned_url("get_object", key)))
    client.put_object(**key, Body=write_shard(tmp_path / "a.tar", 0, salt=1).read_bytes())
    with pytest.raises(ShardError, match="has changed"):
        epoch(dataset)
    client.delete_object(**key)


@pytest.mark.parametrize("shards", ["data/none.tar", "data/none/*.tar", "data/none/", "no/a.tar"])
def test_what_is_not_in_the_bucket(s3, shards):
    with pytest.raises(FileNotFoundError, match=re.escape(f"s3://{shards.rstrip('/')}")):
        opened(f"s3://{shards}", **s3[0])


def test_a_misspelt_option_is_named(s3):
    with pytest.raises(ShardError, match="conections"):
        opened("s3://data/set/0.tar", conections=3, **s3[0])


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_ranges_from_other_clouds(server, tmp_path, scheme):
    server.folder = tmp_path
    options = {
        "gs": {"base_url": server.url, "bearer_token": "dummy"},
        "az": {"endpoint": server.url, "account_name": "me", "account_key": "ZHVtbXk="},
    }[scheme]
    assert_whole(opened(f"{scheme}://data/index/pyshard-index.json", **options))
    assert all("authorization" in request.headers for request in server.requests)
