"""An artifact and its small files give, on another base, what the source would give there."""

import asyncio
from dataclasses import replace

import pytest

from lorafleet_adapters.pipeline import Pipeline
from lorafleet_adapters.refusal import Reason, Refusal
from lorafleet_adapters.sources.location import trusted_source
from lorafleet_adapters.storage.store import Store
from lorafleet_adapters.validation.stored import NeedsSource, Stored
from support import models
from support.engines import description

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def both_ways(described, tmp_path_factory):
    """Stores an adapter for the usual base. Returns that digest, and two ways to the other's."""
    folder = tmp_path_factory.mktemp("recheck")
    pipeline, kept = Pipeline(Store(folder / "store")), folder / "kept.zip"

    def make(adapter, other):
        source = trusted_source(str(adapter))
        first = runner.run(pipeline.prepare(source, described, kept))
        stored = Stored(
            pipeline.store.path(first.digest), described.tied_head, described.vocab_size
        )
        return (
            first.digest,
            lambda: runner.run(pipeline.recheck(stored, kept, first.revision, other)),
            lambda: runner.run(pipeline.prepare(source, other)),
        )

    with asyncio.Runner() as runner:
        yield make
        runner.run(pipeline.close())


@pytest.fixture(scope="module")
def templated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templated")
    return description(models.make_base(folder, seed=1, template="{{ messages[0].content }}"))


@pytest.mark.parametrize(
    "feature", ["plain", "dora", "dora-on-both", "saved-norms", "head-tokens", "grown", "shrunk"]
)
def test_the_store_gives_what_the_source_would(feature, both_ways, base, templated, tmp_path):
    adapter = models.make_adapter(base, tmp_path / feature, **models.FEATURES[feature])
    _, from_the_store, from_the_source = both_ways(adapter, templated)
    assert from_the_store() == from_the_source()


def test_a_template_that_was_the_bases_own_comes_along(both_ways, base, templated, tmp_path):
    adapter = models.save_tokenizer(models.make_adapter(base, tmp_path / "adapter"))
    first, from_the_store, from_the_source = both_ways(adapter, templated)
    assert from_the_store().digest == from_the_source().digest != first


def test_a_base_that_does_not_fit_is_refused_from_the_store(both_ways, adapters, tmp_path):
    wider = description(models.make_base(tmp_path, hidden_size=96))
    _, from_the_store, _ = both_ways(adapters["plain"], wider)
    with pytest.raises(Refusal) as refused:
        from_the_store()
    assert refused.value.reason == Reason.BASE_MODEL_MISMATCH


def test_a_changed_head_needs_its_source_on_a_base_that_ties_it(both_ways, adapters, described):
    _, from_the_store, _ = both_ways(adapters["head"], replace(described, tied_head=True))
    with pytest.raises(NeedsSource):
        from_the_store()
