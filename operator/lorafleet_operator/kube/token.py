"""The admin token in a Secret. The operator makes it, so that a chart need hold no secret."""

import asyncio
import base64
import logging
import secrets
from pathlib import Path
from typing import Any

import kubernetes
from kubernetes.client import ApiException

from lorafleet_adapters.workers.threads import in_own_thread
from lorafleet_fleet.cluster.client import REQUEST_SECONDS, cause_of
from lorafleet_fleet.serving.lifecycle import StartupError

log = logging.getLogger(__name__)

KEY = "token"
_REFRESH_SECONDS = 5


class SecretToken:
    """Keeps `file` equal to the Secret's token, much sooner than a mounted copy would be."""

    def __init__(self, namespace: str, name: str, file: Path) -> None:
        self._where = (name, namespace)
        self._file = file
        self._api: Any = kubernetes.client.CoreV1Api()

    async def start(self) -> None:
        """Reads the token, or makes one if the Secret has none."""
        try:
            await in_own_thread(self._refresh)
        except Exception as error:  # the client raises its transport's errors as they are
            raise StartupError(
                f"cannot take the admin token from the key {KEY!r} of the Secret {self._where[0]}, "
                f"or make one there: {cause_of(error)}. Check the Secret and the Role."
            ) from None

    async def follow(self) -> None:
        """Reads the token again every few seconds, until it is cancelled."""
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            try:
                await in_own_thread(self._refresh)
            except Exception as error:
                log.warning("The admin token stays as it was: %s", cause_of(error))

    def _refresh(self) -> None:
        secret = self._api.read_namespaced_secret(*self._where, _request_timeout=REQUEST_SECONDS)
        old = self._file.read_bytes() if self._file.exists() else None
        if KEY in (secret.data or {}):
            token = base64.b64decode(secret.data[KEY])
        else:
            # If a sync has emptied the Secret, the running pods still have the old token.
            token = old or secrets.token_hex(32).encode()
            patch = {
                "metadata": {"resourceVersion": secret.metadata.resource_version},
                "data": {KEY: base64.b64encode(token).decode()},
            }
            try:
                self._api.patch_namespaced_secret(
                    *self._where, patch, _request_timeout=REQUEST_SECONDS
                )
            except ApiException as error:
                if error.status != 409:
                    raise
                self._refresh()  # another operator has made one first
                return
        if token != old:
            self._file.with_suffix(".new").write_bytes(token)
            self._file.with_suffix(".new").replace(self._file)
