"""Credentials, regions and faults of buckets, on a stand-in. It holds obstore's texts too."""

import gzip
import json
import pickle
import re
import sys
import time
from datetime import datetime, timedelta, timezone

import pytest
from remoting import COUNT, PATTERN, assert_whole, checked, epoch, opened, write_shard
from server import Server
from torch.utils.data import DataLoader

import pyshard
import seams
from pyshard import ShardError
from storage.remote.hub import tag_of

pytest.importorskip("botocore")

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy"}
MANIFEST = "s3://data/index/pyshard-index.json"
EXPIRED = 400, b"<Error><Code>ExpiredToken</Code><Token-0>SECRET</Token-0></Error>", {}


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    server.folder = tmp_path
    seams.patch(monkeypatch, CREDENTIAL_RENEWAL_SECONDS=0)
    return server


@pytest.fixture
def aws_file(tmp_path):
    def write(name, text):
        (folder := tmp_path / "home" / ".aws").mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.part").write_text(text)
        (folder / f"{name}.part").rename(folder / name)

    return write


def keys_of(profile, key):
    return f"[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = dummy\n"


def signed_as(request):
    """The key and the region."""
    found = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", request.headers.get("authorization", ""))
    return found and found.groups()


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({"AWS_PROFILE": "work"}, {}, ("WORK", "eu-west-3")),
        ({}, {"profile": "work"}, ("WORK", "eu-west-3")),
        ({"AWS_PROFILE": "work", "AWS_REGION": "sa-east-1"}, {}, ("WORK", "sa-east-1")),
        ({"AWS_PROFILE": "work", "AWS_DEFAULT_REGION": "us-west-1"}, {}, ("WORK", "us-west-1")),
        ({"AWS_PROFILE": "work", "AWS_REGION": "sa-east-1"}, {"region": "auto"}, ("WORK", "auto")),
        ({"AWS_PROFILE": "work"}, KEYS, ("dummy", "eu-west-3")),
        (
            {"AWS_ACCESS_KEY_ID": "VARIABLE", "AWS_SECRET_ACCESS_KEY": "x"},
            {},
            ("VARIABLE", "us-east-1"),
        ),
        ({}, {}, ("DEFAULT", "us-east-1")),
        ({}, {"skip_signature": True}, None),
    ],
)
def test_keys_region_and_endpoint_are_the_aws_clis(
    s3, aws_file, monkeypatch, variables, options, expected
):
    aws_file("credentials", keys_of("work", "WORK") + keys_of("default", "DEFAULT"))
    endpoint = f"endpoint_url = {s3.url}\n"
    aws_file("config", f"[default]\n{endpoint}[profile work]\nregion = eu-west-3\n{endpoint}")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    # Were the profile's endpoint missed, this proxy would get the request, and not AWS.
    with Server(s3.folder) as trap:
        client = {"proxy_url": trap.url, "proxy_excludes": "127.0.0.1"}
        assert len(opened("s3://data/0.tar", client_options=client, **options)) == 20
    assert set(map(signed_as, s3.requests)) == {expected}


def test_a_profile_may_ask_for_the_bucket_in_the_host(aws_file):
    aws_file(
        "config",
        "[default]\nendpoint_url = http://localhost:1\ns3 =\n  addressing_style = virtual\n",
    )
    settings = seams.bucket_settings("s3://data", KEYS)
    assert settings["endpoint"] == seams.bucket_url(settings, "data") == "http://data.localhost:1"
    assert settings["virtual_hosted_style_request"]


def test_no_credentials_are_named_as_such(s3, monkeypatch):
    with pytest.raises(ShardError, match=r"no usable credentials.*skip_signature=True") as caught:
        opened("s3://data/0.tar", endpoint=s3.url)
    assert not isinstance(caught.value, FileNotFoundError)
    monkeypatch.setenv("AWS_PROFILE", "misspelt")
    with pytest.raises(ShardError, match=r"profile \(misspelt\) could not be found"):
        opened("s3://data/0.tar", endpoint=s3.url)
    assert s3.requests == []


@pytest.mark.parametrize("scheme", ["s3", "az"])
def test_a_machine_without_a_role_is_not_a_missing_file(s3, scheme):
    s3.always = 404
    own = {"s3": {"metadata_endpoint": s3.url}, "az": {"msi_endpoint": s3.url, "account_name": "a"}}
    with pytest.raises(ShardError, match="no usable credentials"):
        opened(f"{scheme}://data/0.tar", endpoint=s3.url, **own[scheme])


@pytest.mark.parametrize("refusal", [EXPIRED, 403], ids=["expired", "forbidden"])
@pytest.mark.parametrize("source", ["file", "process", "provider"])
def test_keys_that_expire_are_renewed(s3, aws_file, tmp_path, source, refusal):
    def issue(key):
        expires = datetime.now(timezone.utc) + timedelta(hours=1)
        issued.update(access_key_id=key, secret_access_key="x", token="y", expires_at=expires)
        reply = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "x", "SessionToken": "y"}
        (tmp_path / "keys").write_text(json.dumps({**reply, "Expiration": expires.isoformat()}))
        if source == "file":
            aws_file("credentials", keys_of("default", key))
        s3.judge = lambda request: signed_as(request)[0] != key and refusal

    issued = {}
    aws_file("config", f"[default]\ncredential_process = cat {tmp_path / 'keys'}\n")
    issue("FIRST")
    options = {"credential_provider": issued.copy} if source == "provider" else {}
    dataset = opened(MANIFEST, endpoint=s3.url, **options)
    for key in ("SECOND", "THIRD"):
        issue(key)
        assert_whole(dataset)


def test_expired_keys_are_waited_for_only_in_mid_run(s3, aws_file):
    aws_file("credentials", keys_of("default", "OLD"))
    dataset = opened(MANIFEST, endpoint=s3.url)

    def judge(request):
        if len(s3.requests) == 6:
            aws_file("credentials", keys_of("default", "NEW"))
        return signed_as(request) == ("OLD", "us-east-1") and EXPIRED

    s3.forget()
    s3.judge = judge
    assert dataset[0]["label"] == 0
    s3.always = EXPIRED
    with pytest.raises(ShardError, match=r"ExpiredToken.*have expired. Log in again") as caught:
        opened(MANIFEST, endpoint=s3.url)
    assert not re.search("SECRET|tried", str(caught.value))


@pytest.mark.parametrize("faults", [[EXPIRED], [301, 503]], ids=["expired", "region"])
def test_a_new_process_has_the_patience_of_the_run(s3, faults):
    dataset = pickle.loads(pickle.dumps(opened(MANIFEST, endpoint=s3.url, **KEYS)))
    assert len(dataset.keys()[:1]) == 1
    s3.faults = [*faults]
    assert dataset[0]["label"] == 0
    assert s3.faults == []


def test_settings_as_people_type_them(s3, monkeypatch):
    assert len(opened("s3://data/0.tar", endpoint=s3.url, **dict.fromkeys(KEYS, "dummy\n"))) == 20
    with pytest.raises(ShardError, match="must start with https://"):
        opened("s3://data/0.tar", endpoint=s3.url.removeprefix("http://"), **KEYS)
    monkeypatch.setenv("AWS_CA_BUNDLE", "/nowhere.pem")
    with pytest.raises(ShardError, match="ca_bundle, must name a PEM file"):
        opened("s3://data/0.tar", endpoint=s3.url, **KEYS)


@pytest.mark.parametrize("status", [301, 400])
@pytest.mark.parametrize("options", [{}, {"region": "us-west-2"}], ids=str)
def test_the_buckets_region_is_found(s3, status, options):
    elsewhere = status, b"<Code>PermanentRedirect</Code>", {"X_Amz_Bucket_Region": "eu-north-1"}
    s3.judge = lambda request: signed_as(request) != ("dummy", "eu-north-1") and elsewhere
    assert_whole(opened(f"s3://data/{PATTERN}", endpoint=s3.url, **KEYS, **options))
    assert sum(request.method == "HEAD" for request in s3.requests) == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (404, "no such file"),
        (403, "403 Forbidden; check the credentials"),
        (401, "401 Unauthorized; check the credentials"),
        (301, "in another region"),
        (
            (503, b"<Code>SlowDown</Code>SECRET", {}),
            r"503 Service Unavailable \(SlowDown\) \(tried",
        ),
        ("stall", r"sent nothing for too long.*\(tried"),
        ("trickle", r"stalled at .* bytes a second \(tried"),
        ("drop", r"the connection failed.*\(tried"),
        ("hang up", r"the connection failed.*\(tried"),
    ],
    ids=lambda value: str(value)[:8],
)
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_each_lasting_fault_is_told_for_what_it_is(s3, monkeypatch, scheme, fault, cause):
    if fault not in ("stall", "trickle"):
        seams.tolerate_slow_replies(monkeypatch)
    options = {"endpoint": s3.url, **KEYS} if scheme == "s3" else {}
    shards = MANIFEST if scheme == "s3" else f"{s3.url}/data/index/pyshard-index.json"
    dataset = opened(shards, timeout_seconds=1, **options)
    s3.always = fault
    cause = "301 Moved" if (scheme, fault) == ("http", 301) else cause
    with pytest.raises(ShardError, match=cause) as caught:
        dataset[0]
    assert "SECRET" not in str(caught.value)


def test_a_slow_link_is_not_a_stalled_one(s3, data):
    dataset = opened(MANIFEST, endpoint=s3.url, timeout_seconds=1.6, **KEYS)
    s3.seconds_per_64_kb = 0.1  # So the one read takes longer than a try may be silent.
    assert checked([dataset[range(20)]]) == list(range(20))


@pytest.mark.filterwarnings("ignore:.*ignores range requests")
def test_a_bucket_that_ignores_ranges(s3):
    s3.ignores_range = True
    assert_whole(opened(MANIFEST, endpoint=s3.url, **KEYS))


def test_a_listing_whose_tags_are_not_those_of_the_reads(s3, data):
    def listing(request):
        if "list-type" not in request.query:
            return None
        entries = "".join(
            f"<Contents><Key>{path.name}</Key><Size>{path.stat().st_size}</Size>"
            f"<ETag>listed-{path.stat().st_mtime_ns}</ETag>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for path in sorted(data.glob("*.tar"))
        )
        return 200, f"<ListBucketResult>{entries}</ListBucketResult>".encode(), {}

    s3.judge = listing
    dataset = opened("s3://data/", endpoint=s3.url, **KEYS)
    assert_whole(dataset)
    write_shard(data / "3.tar", 3, salt=1)
    with pytest.raises(ShardError, match=r"3\.tar.*has changed"):
        epoch(dataset)


@pytest.mark.parametrize("iterable", [False, True])
def test_forked_workers_download_through_a_helper(s3, aws_file, iterable):
    aws_file("credentials", keys_of("default", "FILE"))
    dataset = opened(MANIFEST, endpoint=s3.url)  # obstore has threads now, which workers lack.
    if iterable:
        dataset = pyshard.IterableShardDataset(dataset, 8)
    options = {"collate_fn": pyshard.collate, "multiprocessing_context": "fork", "timeout": 30}
    assert checked(DataLoader(dataset, 8, num_workers=1, **options)) == list(range(COUNT))


@pytest.mark.parametrize("how", ["option", "variable"])
@pytest.mark.parametrize("secret", ["AccountKey=ZHVtbXk=", "SharedAccessSignature=sv=1&sig=a%2Bb"])
def test_an_azure_connection_string(s3, monkeypatch, how, secret):
    text = f"DefaultEndpointsProtocol=http;AccountName=me;{secret};BlobEndpoint={s3.url};"
    if how == "variable":
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    options = {"connection_string": text} if how == "option" else {}
    assert len(opened("az://data/0.tar", **options)) == 20
    for request in s3.requests:
        is_signed = request.headers.get("authorization", "").startswith("SharedKey me:")
        assert is_signed if "Key" in secret else request.query == "sv=1&sig=a%2Bb"


def test_az_login(s3, tmp_path, monkeypatch):
    pytest.importorskip("azure.identity")
    (program := tmp_path / "bin" / "az").parent.mkdir()
    monkeypatch.setenv("PATH", f"{program.parent}:/bin")
    program.write_text("#!/bin/sh\necho \"Please run 'az login'\" >&2; exit 1")
    program.chmod(0o755)
    with pytest.raises(ShardError, match=r"(?s)no usable credentials.*az login"):
        opened("az://data/0.tar", endpoint=s3.url, account_name="me")
    reply = {"accessToken": "FROMCLI", "expires_on": int(time.time()) + 3600}
    program.write_text(f"#!/bin/sh\necho '{json.dumps(reply)}'")
    assert len(opened("az://data/0.tar", endpoint=s3.url, account_name="me")) == 20
    assert {request.headers["authorization"] for request in s3.requests} == {"Bearer FROMCLI"}


def test_googles_federated_credentials(s3, tmp_path, monkeypatch):
    pytest.importorskip("google.auth")
    (tmp_path / "subject").write_text("from another provider")
    federated = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/locations/global/workforcePools/a/providers/b",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{s3.url}/exchange",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (tmp_path / "google.json").write_text(json.dumps(federated))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
    monkeypatch.setenv("https_proxy", s3.url)  # For whatever else google-auth might ask Google.
    reply = 200, json.dumps({"access_token": "federated", "expires_in": 3600}).encode(), {}
    s3.judge = lambda request: request.method == "POST" and reply
    assert len(opened("gs://data/0.tar", base_url=s3.url)) == 20
    reads = [request for request in s3.requests if request.method == "GET"]
    assert {request.headers["authorization"] for request in reads} == {"Bearer federated"}


@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
def test_credentials_that_need_google_auth_say_so(s3, tmp_path, monkeypatch, kind):
    (folder := tmp_path / "home/.config/gcloud").mkdir(parents=True)
    (folder / "application_default_credentials.json").write_text(json.dumps({"type": kind}))
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(ShardError, match=f"{kind} need google-auth: pip install"):
        opened("gs://data/0.tar", base_url=s3.url)


@pytest.mark.parametrize(
    ("config", "options", "host"),
    [
        ("", {"region": "cn-north-1"}, "data.s3.cn-north-1.amazonaws.com.cn"),
        (
            "region = us-east-2\nuse_fips_endpoint = true",
            {},
            "data.s3-fips.us-east-2.amazonaws.com",
        ),
        (
            "region = eu-west-1\nuse_dualstack_endpoint = true",
            {},
            "data.s3.dualstack.eu-west-1.amazonaws.com",
        ),
        (
            "region = eu-west-1",
            {"virtual_hosted_style_request": False},
            "s3.eu-west-1.amazonaws.com",
        ),
    ],
)
def test_the_host_is_the_one_that_botocore_resolves(aws_file, config, options, host):
    aws_file("config", f"[default]\n{config}\n")
    settings = seams.bucket_settings("s3://data", KEYS | options)  # This sends no request.
    assert settings["endpoint"] == f"https://{host}"
    assert settings["virtual_hosted_style_request"] == host.startswith("data.")


@pytest.mark.parametrize(
    ("variables", "options", "endpoint"),
    [
        ({"AWS_ENDPOINT_URL": "http://minio_server:9000"}, {}, "http://minio_server:9000"),
        ({"AWS_ENDPOINT_URL": "http://localhost"}, {"region": "my_region"}, "http://localhost"),
        (
            {
                "AWS_ENDPOINT_URL": "http://a.b.localhost",
                "AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true",
            },
            {},
            "http://a.b.localhost",
        ),
        ({"AWS_DEFAULT_REGION": ""}, {}, "https://s3.amazonaws.com"),
        (
            {"AWS_REGION": "eu-west-1"},
            {"aws_virtual_hosted_style_request": True},
            "https://s3.eu-west-1.amazonaws.com",
        ),
    ],
)
def test_unusual_endpoints_keep_the_bucket_once(
    aws_file, monkeypatch, variables, options, endpoint
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = seams.bucket_settings("s3://a.b", KEYS | options)  # This sends no request.
    assert settings["endpoint"] == endpoint
    assert not any(value for name, value in settings.items() if "virtual" in name)


def test_a_request_timeout_with_status_400_is_retried(s3):
    dataset = opened(MANIFEST, endpoint=s3.url, **KEYS)
    s3.faults = [(400, b"<Error><Code>RequestTimeout</Code></Error>", {})] * 3
    assert dataset[0]["label"] == 0
    assert s3.faults == []


@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
def test_a_manifest_that_is_stored_with_content_encoding(s3, data, scheme):
    content = (data / "index" / "pyshard-index.json").read_bytes()
    headers = {"ETag": '"1"', "Last_Modified": "Thu, 01 Jan 1970 00:00:00 GMT"}

    def judge(request):
        if not request.path.endswith(".json"):
            return None
        if scheme == "gs" and "gzip" not in request.headers.get("accept-encoding", ""):
            return "hang up"  # Google would unpack it and send no size, which obstore refuses.
        return 200, gzip.compress(content), {"Content_Encoding": "gzip", **headers}

    s3.judge = judge
    url, options = {
        "s3": (MANIFEST, {"endpoint": s3.url, **KEYS}),
        "gs": (MANIFEST.replace("s3", "gs"), {"base_url": s3.url, "skip_signature": True}),
        "http": (MANIFEST.replace("s3:/", s3.url), {}),
    }[scheme]
    assert_whole(opened(url, **options))


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_stray_key_with_an_empty_segment(s3, data, scheme):
    def listing(request):
        if "list-type" not in request.query:
            return None
        paths, is_first = sorted(data.glob("*.tar")), "continuation-token" not in request.query
        entries = [(path.name, path) for path in (paths[:2] if is_first else paths[2:])]
        text = "".join(
            f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size><ETag>{tag_of(path)[:16]}"
            "</ETag><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for key, path in [*entries, ("logs//0.tar", paths[0])]
        )
        text += "<NextContinuationToken>a+b</NextContinuationToken>" * is_first
        return 200, f'<ListBucketResult xmlns="urn:s3">{text}</ListBucketResult>'.encode(), {}

    s3.judge = listing
    if scheme == "s3":
        assert_whole(opened("s3://data/**/*.tar", endpoint=s3.url, **KEYS))
        assert set(map(signed_as, s3.requests)) == {("dummy", "us-east-1")}
        return
    options = {"base_url": s3.url, "skip_signature": True}
    with pytest.raises(ShardError, match=r"'logs//0\.tar'.*brace pattern"):
        opened("gs://data/**/*.tar", **options)
    assert_whole(opened(f"gs://data/{PATTERN}", **options))
