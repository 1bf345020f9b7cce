"""`lorafleet merge`: fetches and validates an adapter, and merges it into its base."""

import logging
import tempfile
from pathlib import Path

from lorafleet.adapter_tools import bases
from lorafleet_adapters.pipeline import Pipeline
from lorafleet_adapters.refusal import Refusal, printable
from lorafleet_adapters.sources.fetching import fetched
from lorafleet_adapters.sources.location import redacted, trusted_source
from lorafleet_adapters.storage.store import Store
from lorafleet_adapters.validation.lineage import pinned_revision
from lorafleet_adapters.workers.threads import in_own_thread
from lorafleet_fleet.serving.lifecycle import StartupError
from lorafleet_server.description import describe
from lorafleet_server.merging.merge import merge
from lorafleet_server.models.loading.locate import locate
from lorafleet_server.models.spec import ModelError
from lorafleet_server.text.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


async def run(
    adapter: str, base: str | None, revision: str | None, dtype: str, output: Path
) -> None:
    """Writes the merged model. The output folder appears whole or not at all."""
    try:
        output = output.resolve()
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise StartupError(f"{output} is there already. Name a new or an empty folder.")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".lorafleet-", dir=output.parent) as scratch:
            model = Path(scratch, "model")
            model.mkdir()
            await _write(adapter, base, revision, dtype, Pipeline(Store(Path(scratch))), model)
            model.replace(output)
    except (Refusal, ModelError, bases.UnusableBase, OSError) as error:
        raise StartupError(printable(f"cannot merge {redacted(adapter)}: {error}")) from error
    log.info("Wrote %s, in %s.", output, dtype)


async def _write(
    adapter: str,
    base: str | None,
    revision: str | None,
    dtype: str,
    pipeline: Pipeline,
    output: Path,
) -> None:
    try:
        async with fetched(trusted_source(adapter)) as files:
            name = base or bases.named_by(files)
            revision = revision or pinned_revision(files.folder, name)
            try:
                model = await in_own_thread(lambda: locate(name, revision))
            except ModelError as error:
                raise bases.unusable(name, revision, error) from error
            tokenizer = Tokenizer(model.folder, None)
            prepared = await pipeline.validate(files, describe(name, model, tokenizer))
    finally:
        await pipeline.close()
    for warning in prepared.summary.warnings:
        log.warning("%s: %s", printable(redacted(adapter)), warning)
    at = f", at commit {model.commit}" if model.commit else ""
    log.info("Merging into the language model of %s%s.", printable(name), at)
    artifact = pipeline.store.path(prepared.digest)
    await in_own_thread(lambda: merge(model, tokenizer, artifact, dtype, output))
