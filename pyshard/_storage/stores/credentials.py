"""Finds a bucket's credentials, region and endpoint in the same way as its cloud's own tools."""

import importlib.util
import json
import os
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pyshard._storage import urls
from pyshard._storage.stores.store import INVALID_REQUEST, RequestError

Settings = dict[str, Any]

# If any of these settings is present, the user has chosen the credentials explicitly.
_AWS_EXPLICIT = {
    *("access_key_id", "web_identity_token_file", "metadata_endpoint"),
    *("container_credentials_relative_uri", "container_credentials_full_uri"),
}
_GOOGLE_EXPLICIT = {
    "service_account",
    "service_account_path",
    "service_account_key",
    "bearer_token",
}
_AZURE_EXPLICIT = {
    *("account_key", "access_key", "master_key", "sas_key", "sas_token", "token", "bearer_token"),
    *("client_id", "use_azure_cli", "use_emulator", "credential_type", "msi_endpoint"),
    *("identity_endpoint", "object_id", "msi_resource_id", "fabric_token_service_url"),
}
_AWS_ENDPOINT = "endpoint", "endpoint_url_s3", "endpoint_url"
_VIRTUAL = "virtual_hosted_style_request"
_TRUE = {"true", "1", "yes", "on", "y"}
_ADVICE = {
    "s3": "Set $AWS_ACCESS_KEY_ID or, with botocore installed, $AWS_PROFILE",
    "gs": "Set $GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
    "az": "Put a key or a connection_string in storage_options, or install azure-identity and run "
    "`az login`",
}
_GOOGLE_AUTH = "google-auth[requests]"
_PUBLIC = "; for a public bucket, put skip_signature=True in storage_options"


def settings_for(url: str, given: Mapping[str, Any]) -> Settings:
    """Return the obstore settings for a bucket. The user's settings in `given` take precedence."""
    scheme, _, bucket = url.partition("://")
    stripped = {name: v.strip() if isinstance(v, str) else v for name, v in given.items()}
    settings = {"s3": _for_aws, "gs": _for_google, "az": _for_azure}[scheme](stripped, bucket)
    for name, value in settings.items():
        if name.lower().endswith(("endpoint", "_url")) and not urls.is_http(str(value).lower()):
            raise RequestError(
                INVALID_REQUEST, f"the {name} setting must start with https:// or http://"
            )
    return settings


def missing_error(scheme: str, cause: object) -> RequestError:
    """Return the error for credentials that cannot be found, with advice for that cloud."""
    text = f"there are no usable credentials ({urls.scrub(str(cause))}). {_ADVICE[scheme]}{_PUBLIC}"
    return RequestError(INVALID_REQUEST, text)


def _normalize_names(settings: Mapping[str, Any], *prefixes: str) -> Settings:
    """Lowercase the settings' names and remove the cloud's prefix. obstore accepts either form."""
    normalized = {}
    for name, value in settings.items():
        name = name.lower()
        normalized[next((name[len(p) :] for p in prefixes if name.startswith(p)), name)] = value
    return normalized


def _environment(*prefixes: str) -> Settings:
    variables = {k: v for k, v in os.environ.items() if v and k.lower().startswith(prefixes)}
    return _normalize_names(variables, *prefixes)


def _needs_no_lookup(*settings: Settings) -> bool:
    """Return True if the user passed a credential provider, or turned off signing."""
    skips = (str(some.get("skip_signature")).lower() for some in settings)
    return "credential_provider" in settings[0] or bool(_TRUE & {*skips})


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:  # The parent package is missing.
        return False


def _for_aws(given: Settings, bucket: str) -> Settings:
    if not _is_installed("botocore"):
        return given
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    profile = given.pop("profile", None)
    named, environment = _normalize_names(given, "aws_"), _environment("aws_")
    is_explicit = bool(named.keys() & _AWS_EXPLICIT) or _needs_no_lookup(named, environment)
    session = Session(profile=profile)
    try:
        scoped = session.get_scoped_config()
    except BotoCoreError as error:
        if is_explicit or ("access_key_id" in environment and not profile):
            return given
        raise RequestError(
            INVALID_REQUEST,
            f"the AWS configuration cannot be used: {error}. Check $AWS_PROFILE and ~/.aws/config",
        ) from None

    found: Settings = {}
    provider_config = getattr(given.get("credential_provider"), "config", None) or {}
    known = {**environment, **provider_config, **named}
    chosen = {**provider_config, **named}
    region = chosen.get("region") or chosen.get("default_region")
    if not region and (
        region := environment.get("region") or session.get_config_variable("region")
    ):
        found["region"] = region
    if not (named.keys() & {*_AWS_ENDPOINT} or "endpoint" in known):
        is_ignored = session.get_config_variable("ignore_configured_endpoint_urls")
        provider = ConfiguredEndpointProvider(session.full_config, scoped, "s3")
        # Other services than AWS have hosts and regions whose names botocore's client would refuse.
        if not is_ignored and (endpoint := provider.provide()):
            found["endpoint"] = endpoint
            is_virtual = (scoped.get("s3") or {}).get("addressing_style") == "virtual"
            if is_virtual and _VIRTUAL not in known:
                found |= {"endpoint": endpoint.replace("://", f"://{bucket}.", 1), _VIRTUAL: True}
        elif "s3_express" not in known:
            url = _url_on_aws(session, bucket, region or "us-east-1", known.get(_VIRTUAL))
            found["endpoint"] = url.removesuffix(f"/{bucket}")
            # A bucket with dots in its name goes in the path, whatever the user has asked for.
            found[_VIRTUAL] = found["endpoint"] == url
            given = {name: v for name, v in given.items() if not name.lower().endswith(_VIRTUAL)}
    if bundle := session.get_config_variable("ca_bundle"):
        found["ca_file"] = os.path.expanduser(bundle)
    if not is_explicit:
        found["credential_provider"] = _AwsKeys(session)
    return {**found, **given}


def _url_on_aws(session: Any, bucket: str, region: str, virtual: object) -> str:
    """Return a bucket's URL. It depends on the partition, and on settings such as FIPS."""
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError

    def intercept(params: Mapping[str, Any], **_: Any) -> Any:
        return SimpleNamespace(status_code=200), {"url": params["url"]}  # No request is sent.

    style = "virtual" if str(virtual).lower() in _TRUE else "path"
    addressing: Any = None if virtual is None else {"addressing_style": style}
    try:
        config = Config(signature_version=UNSIGNED, s3=addressing)
        client = session.create_client("s3", region, config=config)
        client.meta.events.register("before-call.s3.HeadBucket", intercept)
        return str(client.head_bucket(Bucket=bucket)["url"]).rstrip("/")
    except (BotoCoreError, ValueError) as error:
        text = (
            f"the bucket's address cannot be worked out: {urls.scrub(str(error))}. Check its name "
            "and the region"
        )
        raise RequestError(INVALID_REQUEST, text) from None


def signed_headers(settings: Settings, url: str) -> dict[str, str] | None:
    """Return the headers for a GET request to S3, or None if only obstore can sign it."""
    known = {**_environment("aws_"), **_normalize_names(settings, "aws_")}
    if str(known.get("skip_signature")).lower() in _TRUE:
        return {}
    if provider := known.get("credential_provider"):
        known |= {"session_token": None, **(getattr(provider, "config", None) or {}), **provider()}
    if "access_key_id" not in known or not _is_installed("botocore"):
        return None
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    token = known.get("token") or known.get("session_token")
    keys = Credentials(known["access_key_id"], known.get("secret_access_key"), token)
    region = known.get("region") or known.get("default_region") or "us-east-1"
    S3SigV4Auth(keys, "s3", region).add_auth(request := AWSRequest("GET", url))
    return dict(request.headers.items())


def bucket_url(settings: Settings, bucket: str) -> str:
    """Return the HTTP URL of an S3 bucket, on the configured endpoint or AWS's global one."""
    known = {**_environment("aws_"), **_normalize_names(settings, "aws_")}
    endpoint: str = next(filter(None, map(known.get, _AWS_ENDPOINT)), "https://s3.amazonaws.com")
    return endpoint if f"//{bucket}." in endpoint else f"{endpoint.rstrip('/')}/{bucket}"


class _AwsKeys:
    """Supplies the obstore client with the AWS credentials that botocore finds.

    They are marked as expiring in 20 seconds, so that obstore asks again and gets any renewed ones.
    """

    refresh_threshold = timedelta(0)

    def __init__(self, session: Any) -> None:
        self._session = session

    def __call__(self) -> Settings:
        if (credentials := self._session.get_credentials()) is None:
            raise LookupError("botocore found no AWS credentials")
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(timezone.utc) + timedelta(seconds=20),
        }


def _for_google(given: Settings, bucket: str) -> Settings:
    named, environment = _normalize_names(given, "google_"), _environment("google_")
    if {*named, *environment} & _GOOGLE_EXPLICIT or _needs_no_lookup(named, environment):
        return given
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    default = Path(folder, "application_default_credentials.json")
    path = {**environment, **named}.get("application_credentials", default)
    try:
        kind = json.loads(Path(path).read_bytes())["type"]
    except (OSError, ValueError, KeyError, TypeError):
        return given
    if kind in ("service_account", "authorized_user"):  # obstore reads these itself.
        found = {} if "application_credentials" in named else {"application_credentials": str(path)}
        return {**found, **given}
    if not (_is_installed("google.auth") and _is_installed("requests")):
        text = f"Google credentials of type {kind} need google-auth: pip install '{_GOOGLE_AUTH}'"
        raise RequestError(INVALID_REQUEST, text)

    def provider() -> Any:
        import google.auth
        from obstore.auth.google import GoogleCredentialProvider

        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        load: Any = google.auth.load_credentials_from_file
        credentials, _ = load(str(path), scopes)
        return GoogleCredentialProvider(credentials)

    return {**given, "credential_provider": _create_provider("gs", provider)}


def _for_azure(given: Settings, bucket: str) -> Settings:
    prefixes = "azure_storage_", "azure_"
    text = given.pop("connection_string", None)
    named, environment = _normalize_names(given, *prefixes), _environment(*prefixes)
    is_explicit = bool({*named, *environment} & _AZURE_EXPLICIT) or _needs_no_lookup(
        named, environment
    )
    if text or (not is_explicit and (text := environment.get("connection_string"))):
        found = _parse_connection_string(text)
        is_same_account = named.get("account_name") in (None, found.get("account_name"))
        if is_same_account or text is not environment.get("connection_string"):
            return {**{name: v for name, v in found.items() if name not in named}, **given}
    if "account_name" not in {*named, *environment} and "account" in environment:
        given["account_name"] = environment["account"]  # This is the Azure CLI's variable.
    if is_explicit or not _is_installed("azure.identity"):
        return given

    def provider() -> Any:
        from obstore.auth.azure import AzureCredentialProvider

        return AzureCredentialProvider()

    return {**given, "credential_provider": _create_provider("az", provider)}


def _parse_connection_string(text: str) -> Settings:
    pairs = (part.strip().partition("=") for part in text.split(";"))
    parts = {name.lower(): value for name, _, value in pairs}
    if parts.get("usedevelopmentstorage", "").lower() == "true":
        return {"use_emulator": True}
    account, endpoint = parts.get("accountname"), parts.get("blobendpoint")
    if not (account or endpoint):
        problem = "the Azure connection string must contain an AccountName or a BlobEndpoint"
        raise RequestError(INVALID_REQUEST, problem)
    scheme, suffix = parts.get("defaultendpointsprotocol", "https"), parts.get("endpointsuffix")
    found = {
        "account_name": account or urls.origin_of(endpoint or "").partition("://")[2].split(".")[0],
        "endpoint": endpoint or (suffix and f"{scheme}://{account}.blob.{suffix}"),
        "account_key": parts.get("accountkey"),
        "sas_key": parts.get("sharedaccesssignature"),
    }
    return {name: value for name, value in found.items() if value}


def _create_provider(scheme: str, create: Callable[[], Any]) -> Any:
    try:
        return create()
    except Exception as error:  # Each library raises many different types.
        raise missing_error(scheme, error) from None
