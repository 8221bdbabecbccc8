"""Repeating a request to a store, the hub or a web server until an outage is over."""

import errno
import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from pipelines.errors import one_line

PATIENCE_SECONDS = 300.0  # The hub's rate limits last up to five minutes.
FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10.0
_LEAST_TRIES = 3
_SAY_AFTER_SECONDS = 5
_SAY_EVERY_SECONDS = 60
_NEW_OUTAGE_SECONDS = 120  # A failure this long after the last one starts another outage.

_PASSING_STATUSES = (408, 429)  # and every 5xx but 501
# Arrow reports both of its stores' failures as text.
_STATUS_IN_TEXT = re.compile(r"AWS Error \w+ \(HTTP status (\d+)\)")
_BUSY_STORE = re.compile(
    r"AWS Error (INTERNAL_FAILURE|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING|REQUEST_TIMEOUT)"
    r"|errors when deleting.*(internal error|reduce your request rate|try again)"
    r"|google::cloud::Status\((UNAVAILABLE|INTERNAL|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED)",
    re.DOTALL,
)
_NO_CONNECTION = re.compile(r"AWS Error NETWORK_CONNECTION|CURL error")
_BAD_CERTIFICATE = re.compile(r"CERTIFICATE_VERIFY_FAILED|curlCode: (60|77)|CURL error \[(60|77)")
# By name, since requests, urllib3, httpx and botocore are each imported only where they are used.
_CONNECTION_ERRORS = {
    "ConnectionError",
    "HTTPClientError",
    "IncompleteRead",
    "IncompleteReadError",
    "NetworkError",
    "ProtocolError",
    "ProxyError",
    "Timeout",
    "TimeoutError",
    "TimeoutException",
}

Result = TypeVar("Result")


@dataclass
class _Server:
    """What this process has seen of a server. Its requests share one wait for an outage to end."""

    has_answered: bool = False
    down_since: float | None = None
    last_failure: float = 0.0
    next_notice: float = 0.0


_servers: dict[str, _Server] = {}
_addresses_are_right = False


def trust_addresses() -> None:
    """Wait even for a server that has never answered this process: the driver has reached it."""
    global _addresses_are_right
    _addresses_are_right = True


def patiently(request: Callable[[], Result], server_name: str) -> Result:
    """Return the request's result, repeating it with backoff while its failure may pass.

    A server that has never answered gets only a few tries, since its address may be mistyped.
    """
    server = _servers.setdefault(server_name, _Server())
    tries = 0
    failing_since = None
    while True:
        try:
            result = request()
        except Exception as error:
            if not may_pass(error):
                raise
            tries += 1
            outage_start = _note_failure(server, error)
            failing_since = failing_since or outage_start
            waited = time.monotonic() - failing_since
            is_known = server.has_answered or _addresses_are_right
            if tries >= _LEAST_TRIES and (waited >= PATIENCE_SECONDS or not is_known):
                raise
            if is_known:
                _say_why(server, server_name, error, waited)
            pause = min(FIRST_PAUSE_SECONDS * 2 ** min(tries - 1, 16), _LONGEST_PAUSE_SECONDS)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        else:
            server.has_answered = True
            server.down_since = None
            return result


def may_pass(error: BaseException) -> bool:
    """Return whether the failure is an outage, and not a refusal or a missing file."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return False
    if status := http_status(error):
        return status in _PASSING_STATUSES or (status >= 500 and status != 501)
    return _lacks_connection(error) or bool(_BUSY_STORE.search(str(error)))


def http_status(error: BaseException) -> int | None:
    """Return the status with which the server answered, if the error tells it."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore's
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if response is not None:
            return int(response.status_code)
    found = _STATUS_IN_TEXT.search(str(error))
    return int(found[1]) if found else None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and those that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__


def _lacks_connection(error: BaseException) -> bool:
    if any(_BAD_CERTIFICATE.search(str(cause)) for cause in causes(error)):
        return False
    kinds = {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}
    if "OfflineModeIsEnabled" in kinds:  # The hub's client derives it from ConnectionError.
        return False
    return bool(kinds & _CONNECTION_ERRORS or _NO_CONNECTION.search(str(error)))


def _note_failure(server: _Server, error: Exception) -> float:
    """Return when the outage began."""
    now = time.monotonic()
    since = server.down_since
    if since is None or now - server.last_failure > _NEW_OUTAGE_SECONDS:
        since = now
    server.down_since = since
    server.last_failure = now
    if not _lacks_connection(error):
        server.has_answered = True
    return since


def _say_why(server: _Server, name: str, error: Exception, waited: float) -> None:
    now = time.monotonic()
    if _SAY_AFTER_SECONDS <= waited < PATIENCE_SECONDS and now >= server.next_notice:
        server.next_notice = now + _SAY_EVERY_SECONDS
        left = PATIENCE_SECONDS - waited
        notice = f"{name} is failing: {one_line(error)}. Retrying for up to {left:.0f} s."
        logging.getLogger(__name__).warning(notice)
