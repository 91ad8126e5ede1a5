"""URLs, and names for them that hold no secret."""

import hashlib
import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from pyshard._base.errors import ShardError

SCHEMES = ("http", "https", "s3", "gs", "az", "hf")
PIPE = "pipe:"

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_PACKED = re.compile(r"\.(gz|bz2|xz|tgz|tbz2?|txz|zstd?|tzst)$", re.IGNORECASE)
# What S3, CloudFront, Google Cloud and Azure sign URLs with. It changes while the file does not.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|(aws|google)access(key)?id|signature|expires|policy|key-pair-id|.*token"
    r"|sig|s[eiprstv]|s(ip|pr|rt|dd|es)|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)


def is_url(name: str) -> bool:
    """Whether it names something that is not a local file."""
    if name.startswith("/"):
        return False
    return name.startswith(PIPE) or bool(_SCHEME.match(name) and not name.startswith("file:"))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def origin_of(url: str) -> str:
    """The scheme with the host or the bucket."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{re.split('[/?#]', rest, maxsplit=1)[0].rpartition('@')[2]}"


def path_of(url: str) -> str:
    """As the store knows it. Only HTTP has escapes and queries."""
    if is_http(url):
        return unquote(urlsplit(url).path).lstrip("/")
    return url.partition("://")[2].partition("/")[2]


def is_packed(url: str) -> bool:
    """Whether the shard can only be read from its start."""
    return url.startswith(PIPE) or bool(_PACKED.search(path_of(url)))


def name_of(url: str) -> str:
    """What messages, indexes and caches call it. Newly signed, it keeps its name."""
    if url.startswith(PIPE):
        files = re.findall(r"[\w.-]+\.(?:tar(?:\.\w+)?|tgz)\b", url)
        program = next((word for word in url[len(PIPE) :].split() if "=" not in word), "")
        return f"{PIPE}{' '.join([program, *files[-1:]])} #{_short_hash(url)}"
    scheme = url.partition("://")[0]
    if scheme not in SCHEMES:
        known = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        raise ShardError(f"{scheme}:// is not supported; use a path, {known} or {PIPE}")
    host = re.split("[/?#]", url.partition("://")[2])[0]
    if not is_http(url):
        if ":" in host:
            raise ShardError(f"a {scheme}:// URL holds no keys; give those in storage_options")
        return url
    if "@" in url and "@" not in host and re.fullmatch(r"[^:\[]*:.*\D.*", host):
        raise ShardError("in a URL's password, write / as %2F, ? as %3F and # as %23")
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise ShardError(f"this is not a URL: {error}", scrub(url)) from None
    rest = [pair for pair in parse_qsl(parts.query, True) if not _SIGNING.fullmatch(pair[0])]
    rest = [] if rest == [("download", "true")] else rest  # As the Hub's pages add it.
    return origin_of(url) + parts.path + (f"#{_short_hash(repr(rest))}" if rest else "")


def beside(url: str, relative: str) -> str:
    """The URL of a path that is relative to `url`'s folder. It keeps the credentials."""
    base, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    scheme, _, rest = base.partition("://")
    host, *steps = rest.split("/")
    del steps[-1:]
    for step in relative.split("/"):
        if step == "..":
            del steps[-1:]
        elif step not in ("", "."):
            steps.append(quote(step) if is_http(url) else step)
    return f"{scheme}://{'/'.join([host, *steps])}{mark}{query}"


def scrub(text: str) -> str:
    """Remove passwords and queries from the URLs in another program's message."""
    text = re.sub(r"(?<=://)[^/\s@]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def _short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
