"""Requests to S3: which client to use, what each failure means, and trying again.

botocore's own retries are off. They last for seconds, ignore Retry-After and a body that is cut
short, and draw on one small allowance that a few threads use up at once.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from vistaray.models.errors import InputError
from vistaray.pipelines.storage.outages import Service, TemporaryError, retry_after

CONNECTIONS = 32
# After a look-up that found no credentials, the next is made no sooner than this.
LOOK_UP_EVERY_SECONDS = 1.0
# One look-up can miss. After this many, a public bucket's refusal is believed.
LOOK_UPS_TO_BE_SURE = 3
TEMPORARY_CODES = ("RequestTimeout", "SlowDown", "ConditionalRequestConflict", "BadDigest")
EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")
WRONG_KEY_CODES = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidToken",
    "RequestTimeTooSkewed",
    "AuthorizationHeaderMalformed",
)
T = TypeVar("T")
Operation = Callable[[Any, str, str], T]  # of a boto3 client, a bucket and a key


class Endpoint(NamedTuple):
    """A server other than the one that boto3 is set up for."""

    url: str
    verify: bool = True


class _Connection:
    """A client for one endpoint. It signs requests if there are credentials, and else keeps
    looking for some: a boto3 client that once found none stays that way."""

    def __init__(self, endpoint: Endpoint | None) -> None:
        self.endpoint = endpoint
        self.service = Service("S3")
        self.public_buckets: set[str] = set()  # those that have answered without credentials
        self.missed_look_ups = 0
        self._lock = threading.Lock()
        self._client: Any = None
        self._made_at = 0.0

    def client(self) -> tuple[Any, bool]:
        """The client, and whether it signs."""
        with self._lock:
            if self._client is None:
                self._connect()
            return self._client, not self.missed_look_ups

    def look_again(self) -> None:
        with self._lock:
            if time.monotonic() - self._made_at > LOOK_UP_EVERY_SECONDS:
                self._client = None

    def _connect(self) -> None:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config

        session = boto3.Session()
        signs = session.get_credentials() is not None
        config = Config(
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=CONNECTIONS,
            connect_timeout=10,
            read_timeout=30,
            signature_version=None if signs else UNSIGNED,
        )
        url, verify = self.endpoint or (None, True)
        self._client = session.client(
            "s3", endpoint_url=url, verify=None if verify else False, config=config
        )
        self.missed_look_ups = 0 if signs else self.missed_look_ups + 1
        self._made_at = time.monotonic()

    def attempt(self, path: str, operation: Operation[T]) -> T:
        bucket, _, key = path.removeprefix("s3://").partition("/")
        signed = True
        try:
            client, signed = self.client()
            result = operation(client, bucket, key)
        except Exception as error:
            meaning = meaning_of(error, path)
            if isinstance(meaning, PermissionError) and not signed:
                meaning = self._refused_without_credentials(path, bucket)
            if isinstance(meaning, _CredentialsMissingError):
                self.look_again()
            if meaning is error:
                raise
            raise meaning from None
        if not signed:
            self.public_buckets.add(bucket)
        return result

    def _refused_without_credentials(self, path: str, bucket: str) -> Exception:
        reason = f"{path}: it is not public, and no AWS credentials were found"
        if bucket in self.public_buckets and self.missed_look_ups >= LOOK_UPS_TO_BE_SURE:
            return PermissionError(reason)
        return _CredentialsMissingError(reason)


class _CredentialsMissingError(TemporaryError):
    """A new look-up may help."""


_connecting = threading.Lock()


@cache
def _connection(endpoint: Endpoint | None, settings: frozenset[tuple[str, Any]]) -> _Connection:
    """A caller who changes AWS's variables gets a new one."""
    return _Connection(endpoint)


def call(path: str, operation: Operation[T], endpoint: Endpoint | None = None) -> T:
    """Run `operation`, which must be safe to repeat, until S3 answers it. A refusal becomes the
    error that a file would raise."""
    names = [name for name in list(os.environ) if name.startswith("AWS_")]
    with _connecting:
        connection = _connection(endpoint, frozenset((n, os.environ.get(n)) for n in names))
    return connection.service.call(lambda: connection.attempt(path, operation))


def meaning_of(error: Exception, path: str) -> Exception:
    """boto3's error as a TemporaryError, a file's error or an InputError. Others are kept."""
    from boto3.exceptions import Boto3Error
    from botocore import exceptions as boto
    from urllib3.exceptions import HTTPError

    if isinstance(error, Boto3Error) and isinstance(error.__context__, boto.ClientError):
        error = error.__context__  # an upload hides S3's answer
    if isinstance(error, boto.ClientError):
        if error.operation_name.startswith(("AssumeRole", "GetRoleCredentials")):
            return _CredentialsMissingError(f"{path}: {error}")
        return _meaning_of_answer(error.response, path)
    if isinstance(error, boto.ParamValidationError):
        return OSError(f"{path}: not a valid S3 address")
    missed = boto.NoCredentialsError | boto.CredentialRetrievalError | boto.MetadataRetrievalError
    if isinstance(error, missed) or "credentials are still expired" in str(error):
        return _CredentialsMissingError(f"{path}: {error}")
    broken = boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError
    if isinstance(error, broken | boto.FlexibleChecksumError | Boto3Error | HTTPError):
        return TemporaryError(f"{path}: {error}")
    if isinstance(error, boto.BotoCoreError):
        return InputError(f"Cannot reach {path}, because of AWS's settings: {error}")
    return error


def _meaning_of_answer(response: dict[str, Any], path: str) -> Exception:
    status = response["ResponseMetadata"].get("HTTPStatusCode", 500)
    code = response.get("Error", {}).get("Code")
    reason = f"{path}: {response.get('Error', {}).get('Message') or f'HTTP {status}'}"
    if code in EXPIRED_CODES:
        return _CredentialsMissingError(reason)
    if code in WRONG_KEY_CODES:  # every file would be refused, so none of them is to blame
        return InputError(f"S3 does not accept the AWS credentials ({code}) for {reason}")
    if code in TEMPORARY_CODES or status in (408, 429) or (status >= 500 and status != 501):
        headers = response["ResponseMetadata"].get("HTTPHeaders", {})
        return TemporaryError(reason, retry_after(headers.get("retry-after")))
    kinds = {
        403: PermissionError,
        404: FileNotFoundError,
        409: FileExistsError,
        412: FileExistsError,
    }
    return kinds.get(status, OSError)(reason)
