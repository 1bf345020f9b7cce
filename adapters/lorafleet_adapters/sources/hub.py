"""`hf://org/repo` sources. The revision is resolved to a commit before any file is read.

huggingface_hub lists the commit and addresses its files. `Transport` moves the bytes, since the
library's download can be neither stopped nor limited, and logs signed URLs when it retries.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import PurePosixPath

from huggingface_hub import HfApi, ModelInfo, errors, get_token, hf_hub_url
from huggingface_hub.hf_api import RepoSibling

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources import transport
from lorafleet_adapters.sources.keys import Settings, endpoint_in
from lorafleet_adapters.sources.location import Source, shown
from lorafleet_adapters.sources.scratch import Member, Scratch, under, verified

_TOKEN = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_ENDPOINT = "HF_ENDPOINT"
_REMEDY = "Set HF_TOKEN to a token that may read it; a gated repository's terms must be accepted."


def look(source: Source, scratch: Scratch) -> str:
    return str(_Repository(source, scratch).commit().sha)


def fetch(source: Source, scratch: Scratch) -> str:
    repository = _Repository(source, scratch)
    commit = repository.commit()
    where = f"hf://{repository.name / repository.inside}"
    with contextlib.closing(transport.Transport(repository.settings, scratch, where)) as web:
        read = functools.partial(repository.read, web, commit)
        members = {
            file.rfilename: Member(file.size or 0, functools.partial(read, file))
            for file in commit.siblings or []
            if ".." not in file.rfilename.split("/")
        }
        scratch.take(under(members, str(repository.inside)), where)
    return str(commit.sha)


class _Repository:
    def __init__(self, source: Source, scratch: Scratch) -> None:
        if shown(source.uri) != source.uri:
            message = f"{shown(source.uri)} takes no credentials or query in its URI. {_REMEDY}"
            raise Refusal(Reason.SOURCE_NOT_FOUND, message)
        parts = PurePosixPath(source.uri.removeprefix("hf://")).parts
        self.name = "/".join(parts[:2])
        self.inside = PurePosixPath(*parts[2:], (source.subfolder or "").strip("/"))
        self.settings = settings = Settings(source.secret, source.defaults)
        settings.require_any("hf", _TOKEN[0], *_TOKEN, _ENDPOINT)
        token = next(filter(None, (keys.bearer(*_TOKEN) for keys in settings.credentials)), None)
        self._token = token or (None if settings.own else get_token())
        self._api = HfApi(endpoint_in(settings.layers, _ENDPOINT), token=self._token or False)
        self._source = source
        self._scratch = scratch

    def commit(self) -> ModelInfo:
        revision, attempt = self._source.pinned or self._source.revision, 0
        while True:
            try:
                return self._api.model_info(
                    self.name,
                    revision=revision,
                    files_metadata=True,
                    timeout=transport.IDLE_SECONDS,
                )
            except Exception as error:  # the client's transport errors differ between its releases
                response = getattr(error, "response", None)
                status = getattr(response, "status_code", 0)
                seconds = transport.pause_for(status, getattr(response, "headers", {}), attempt)
                if seconds is None:
                    raise self._explain(error, status, revision) from None
            self._scratch.pause(seconds)
            attempt += 1

    def read(
        self, web: transport.Transport, commit: ModelInfo, file: RepoSibling
    ) -> Iterator[bytes]:
        what = f"{file.rfilename} in {shown(self._source.uri)}"
        url = hf_hub_url(
            self.name, file.rfilename, revision=commit.sha, endpoint=self._api.endpoint
        )
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        with web.open(url, headers) as response:
            if response.status_code != 200:  # a gated repository lists its files to anyone
                raise transport.refusal_for(response.status_code, what, _REMEDY)
            chunks = response.iter_bytes()
            yield from verified(chunks, f"sha256:{file.lfs.sha256}", what) if file.lfs else chunks

    def _explain(self, error: Exception, status: int, revision: str | None) -> Refusal:
        repo, reason = self.name, Reason.SOURCE_NOT_FOUND
        if isinstance(error, errors.GatedRepoError) or status == 403:
            reason, message = Reason.SOURCE_FORBIDDEN, f"the Hub denies access to {repo}. {_REMEDY}"
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{repo} has no branch, tag or commit {revision!r}. Check the revision."
        elif status == 401 and self._token:
            reason = Reason.SOURCE_FORBIDDEN
            message = f"the Hub does not accept the token for {repo}. {_REMEDY}"
        elif isinstance(error, errors.HFValidationError) or status in (401, 404):
            message = f"the Hub has no repository {repo}. Check the name; if private, set HF_TOKEN."
        else:
            cause = transport.in_words(status) if status else transport.cause_of(error)
            reason = Reason.SOURCE_UNAVAILABLE
            message = f"{repo} could not be fetched from the Hub: {cause}."
        note = f" There is no folder ./{repo} either." if self._source.guessed else ""
        return Refusal(reason, message + note)
