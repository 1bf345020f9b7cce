import asyncio
import shutil

from lorafleet_adapters.refusal import Reason, Refusal, invalid
from lorafleet_adapters.sources.fetching import look
from lorafleet_adapters.sources.location import trusted_source
from lorafleet_operator.polling import Poll

DOWN = Refusal(Reason.SOURCE_UNAVAILABLE, "it is down")


def taken_after(poll, *looks, now=0):
    for seen in looks:
        poll.note(seen, now)
    return poll.taken


def test_a_revision_is_taken_once_two_looks_in_a_row_have_seen_it():
    poll = Poll(3600, "a")
    assert poll.note("a", 0) == 3600 and poll.note("b", 0) == 30
    assert taken_after(poll, "c", DOWN, "c") == "a"
    assert taken_after(poll, "c") == "c"


def test_the_first_revision_is_taken_at_once_unless_an_upload_was_seen_under_way():
    assert taken_after(Poll(60, None), "a") == taken_after(Poll(60, None), DOWN, "a") == "a"
    poll, no_weights = Poll(60, None), invalid("it has no weights")
    assert taken_after(poll, no_weights, "a") is no_weights
    assert taken_after(poll, "a") == "a"


def test_a_new_config_beside_the_old_weights_waits_for_new_ones_or_for_an_hour(adapters, tmp_path):
    def revision():
        return asyncio.run(look(trusted_source(str(folder))))

    folder = shutil.copytree(adapters["plain"], tmp_path / "moving")
    poll = Poll(1, served := revision())
    shutil.copy(adapters["rslora"] / "adapter_config.json", folder)
    assert taken_after(poll, *[revision()] * 9) == served != revision()
    shutil.copy(adapters["rslora"] / "adapter_model.safetensors", folder)
    assert taken_after(poll, revision(), revision()) == (served := revision())
    shutil.copy(adapters["plain"] / "adapter_config.json", folder)
    assert (
        taken_after(poll, revision(), now=100) == taken_after(poll, revision(), now=3699) == served
    )
    assert taken_after(poll, revision(), now=3700) == revision()
