"""Parses URLs, and gives each one a name that contains no secrets."""

import hashlib
import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from pyshard._base.errors import ShardError

SCHEMES = ("http", "https", "s3", "gs", "az", "hf")
PIPE = "pipe:"

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|tgz|tbz2?|txz|zstd?|tzst)$", re.IGNORECASE)
# The query parameters with which S3, CloudFront, Google Cloud and Azure sign URLs. They change
# while the file stays the same.
_SIGNATURE_PARAMETER = re.compile(
    r"x-(amz|goog)-.*|(aws|google)access(key)?id|signature|expires|policy|key-pair-id|.*token"
    r"|sig|s[eiprstv]|s(ip|pr|rt|dd|es)|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)


def is_url(name: str) -> bool:
    """Return True if the name is a remote URL or a `pipe:` command, and not a local file."""
    if name.startswith("/"):
        return False
    return name.startswith(PIPE) or bool(_SCHEME.match(name) and not name.startswith("file:"))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def origin_of(url: str) -> str:
    """Return the URL's scheme and its host or bucket, without any user name and password."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{re.split('[/?#]', rest, maxsplit=1)[0].rpartition('@')[2]}"


def path_of(url: str) -> str:
    """Return the file's path on its server. Only HTTP URLs have percent-escapes and queries."""
    if is_http(url):
        return unquote(urlsplit(url).path).lstrip("/")
    return url.partition("://")[2].partition("/")[2]


def is_sequential(url: str) -> bool:
    """Return True for a command or a compressed file, which can only be read from the start."""
    return url.startswith(PIPE) or bool(_COMPRESSED.search(path_of(url)))


def name_of(url: str) -> str:
    """Return the name under which messages, indexes and caches refer to a URL or a command.

    The name contains no password or query, and stays the same when the URL is signed again.
    """
    if url.startswith(PIPE):
        files = re.findall(r"[\w.-]+\.(?:tar(?:\.\w+)?|tgz)\b", url)
        program = next((word for word in url[len(PIPE) :].split() if "=" not in word), "")
        return f"{PIPE}{' '.join([program, *files[-1:]])} #{_short_hash(url)}"
    scheme = url.partition("://")[0]
    if scheme not in SCHEMES:
        known = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        raise ShardError(
            f"{scheme}:// is not supported; use a local path, a {PIPE} command or one of {known}"
        )
    host = re.split("[/?#]", url.partition("://")[2])[0]
    if not is_http(url):
        if ":" in host:
            raise ShardError(
                f"{scheme}:// URLs cannot contain credentials; pass those in storage_options"
            )
        return url
    if "@" in url and "@" not in host and re.fullmatch(r"[^:\[]*:.*\D.*", host):
        raise ShardError(
            "the password in a URL contains a reserved character; write / as %2F, ? as %3F and "
            "# as %23"
        )
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise ShardError(f"this is not a valid URL: {error}", scrub(url)) from None
    query = [p for p in parse_qsl(parts.query, True) if not _SIGNATURE_PARAMETER.fullmatch(p[0])]
    if query == [("download", "true")]:  # The Hugging Face Hub adds this to its download links.
        query = []
    return origin_of(url) + parts.path + (f"#{_short_hash(repr(query))}" if query else "")


def join(url: str, relative: str) -> str:
    """Resolve a path relative to the folder of `url`, keeping its password and query string."""
    base, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    scheme, _, rest = base.partition("://")
    host, *components = rest.split("/")
    del components[-1:]
    for component in relative.split("/"):
        if component == "..":
            del components[-1:]
        elif component not in ("", "."):
            components.append(quote(component) if is_http(url) else component)
    return f"{scheme}://{'/'.join([host, *components])}{mark}{query}"


def scrub(text: str) -> str:
    """Remove passwords and queries from the URLs in another program's message."""
    text = re.sub(r"(?<=://)[^/\s@]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def _short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
