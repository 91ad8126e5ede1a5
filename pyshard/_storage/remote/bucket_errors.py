"""obstore's errors, as RequestErrors.

Its types tell a few statuses. All else is only in its texts, so test_clouds.py holds each match
here to the installed release.
"""

import contextlib
import re
from collections.abc import Iterator

from pyshard._storage.remote import credentials, urls
from pyshard._storage.remote.replies import RANGE_IGNORED, REFUSED, SILENT, RequestError, untrusted

WRONG_REGION = 301
_EXPIRED = re.compile(
    r"\((ExpiredToken|TokenRefreshRequired|InvalidAccessKeyId|InvalidAuthenticationInfo)\)"
)


def is_expiry(error: RequestError) -> bool:
    return bool(_EXPIRED.search(error.text))


@contextlib.contextmanager
def translating(url: str) -> Iterator[None]:
    try:
        from obstore import exceptions
    except ImportError:
        text = "buckets need obstore: install pyshard with its [remote] extra"
        raise RequestError(REFUSED, text) from None
    statuses = {
        FileNotFoundError: 404,
        exceptions.PermissionDeniedError: 403,
        exceptions.UnauthenticatedError: 401,
    }
    try:
        yield
    except exceptions.UnknownConfigurationKeyError as error:
        names = "access_key_id, secret_access_key, endpoint, region and skip_signature"
        raise RequestError(
            REFUSED, f"{error} storage_options takes obstore's, as {names}"
        ) from None
    except (exceptions.BaseError, OSError, ValueError, TypeError) as error:
        raise _translated(url, str(error), statuses.get(type(error))) from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # It can't be imported.
            raise
        text = "obstore can't make a request of these settings; look for odd characters in them"
        raise RequestError(REFUSED, text) from None


def _translated(url: str, message: str, status: int | None) -> RequestError:
    text, _, debug = message.partition("Debug source")
    if found := re.search(r"status code: ((\d{3})[^:]*)", text):
        # Of a body, only the code is safe to show: S3's repeats the signature.
        code = re.search(r"<Code>(\w+)</Code>", text)
        status = status or int(found[2])
        text = f"the server answered {found[1]}" + (f" ({code[1]})" if code else "")
    # Reading needs neither PUT nor POST, so those went to a service that gives credentials.
    if re.search(r"performing (token request|PUT|POST|GET http://169\.254\.)", message):
        may_pass = status is None or status >= 500
        lacking = credentials.lacking(url.partition(":")[0], text.strip())
        return RequestError(None if may_pass else REFUSED, lacking.text)
    if status:
        return RequestError(status, urls.scrub(text.strip()))
    if "redirect without LOCATION" in text:
        return RequestError(
            WRONG_REGION, "the bucket is in another region; put that in storage_options"
        )
    if "non-partial response" in text:
        return RequestError(RANGE_IGNORED, "the server ignores ranges")
    if certificate := re.search(r"InvalidCertificate\(\s*(\w+)", debug):
        return untrusted(certificate[1])
    if "TimedOut" in debug or "kind: Timeout" in debug:
        return RequestError(None, SILENT)
    if "HTTP error" in text:
        reasons = re.findall(r'message: "([^"]+)"|error: "([^"]+)"', debug)
        reason = "".join(reasons[-1]) if reasons else text.strip()
        return RequestError(None, urls.scrub(f"the connection failed: {reason}"))
    return RequestError(REFUSED, urls.scrub(text.strip()))
