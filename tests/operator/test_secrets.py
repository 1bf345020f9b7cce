from lorafleet_operator.supply import as_asked
from support.fleets import adapter


def test_a_lost_version_is_fetched_again_with_its_own_objects_signature():
    subject = adapter(source={"uri": "https://host/a.zip?sig=sql"})
    asked = subject.spec.source
    assert as_asked(subject, asked.shown()) == asked
    earlier = asked.model_copy(update={"uri": "https://host/old.zip"})
    assert as_asked(subject, earlier) == earlier
