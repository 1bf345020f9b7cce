"""`hf://org/repo` sources. The revision is resolved to a commit before any file is read."""

from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, errors

from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources import files
from lorafleet_adapters.sources.location import Fetched, Source

_TIMEOUT_SECONDS = 30


def fetch(source: Source, scratch: Path, download: bool = True) -> Fetched:
    parts = PurePosixPath(source.uri.removeprefix("hf://")).parts
    repo = "/".join(parts[:2])
    inside = PurePosixPath(*parts[2:], (source.subfolder or "").strip("/"))
    where = f"hf://{repo / inside}"
    api = HfApi()
    try:
        info = api.model_info(
            repo,
            revision=source.pinned or source.revision,
            files_metadata=True,
            timeout=_TIMEOUT_SECONDS,
        )
        sizes = {
            str(path.relative_to(inside)): file.size or 0
            for file in info.siblings or []
            if (path := PurePosixPath(file.rfilename)).is_relative_to(inside)
            and not path.is_absolute()
            and ".." not in path.parts
        }
        if not sizes:
            raise Refusal(Reason.SOURCE_NOT_FOUND, f"{where} has no files. Check the subfolder.")
        folder, names = files.choose(sizes, where)
        for name in names if download else ():
            path = inside / folder / name
            api.hf_hub_download(repo, str(path), revision=info.sha, local_dir=scratch)
    except Refusal:
        raise
    except Exception as error:  # the client's transport errors differ between its releases
        refusal = _explain(error, repo, source.revision)
        note = f" There is no folder ./{repo} either." if source.guessed else ""
        raise Refusal(refusal.reason, refusal.message + note) from error
    return Fetched(scratch / inside / folder, str(info.sha))


def _explain(error: Exception, repo: str, revision: str | None) -> Refusal:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError) or status == 403:
        message = f"the Hub denies access to {repo}. Set HF_TOKEN to a token that may read it."
        return Refusal(Reason.SOURCE_FORBIDDEN, message)
    if isinstance(error, errors.RevisionNotFoundError):
        message = f"{repo} has no branch, tag or commit {revision!r}. Check the revision."
        return Refusal(Reason.SOURCE_NOT_FOUND, message)
    if isinstance(error, errors.HFValidationError) or status in (401, 404):
        message = f"the Hub has no repository {repo}. Check the name; if private, set HF_TOKEN."
        return Refusal(Reason.SOURCE_NOT_FOUND, message)
    # The error's own text may hold a signed URL.
    cause = f"HTTP {status}" if status else type(error).__name__
    return Refusal(Reason.SOURCE_UNAVAILABLE, f"{repo} could not be fetched from the Hub: {cause}.")
