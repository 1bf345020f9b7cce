import pytest

from lorafleet_adapters.sizes import FLAG_UNITS, parse_size


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("0", 0), ("500", 500), ("0.2", 0.2), ("2Ki", 2048), ("64Mi", 67_108_864)),
        *(("1.5Gi", 1_610_612_736), ("1Ti", 1_099_511_627_776)),
    ],
)
def test_binary_units_mean_the_same_everywhere(text, value):
    assert parse_size(text) == parse_size(text, FLAG_UNITS) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("32k", 32_000), ("1.5m", 1_500_000), ("2g", 2 * 1000**3), ("1t", 1000**4)),
        *(("8K", 8192), ("0.5M", 524_288), ("8G", 8_589_934_592), ("1T", 1024**4)),
    ],
)
def test_vllms_units_are_only_for_flags(text, value):
    assert (parse_size(text, FLAG_UNITS), parse_size(text)) == (value, None)


@pytest.mark.parametrize("text", ["", "Gi", "-1", "10GB", "1gi", "1e3", "inf", "1.", "9" * 400])
def test_other_text_is_no_size(text):
    assert parse_size(text) is None and parse_size(text, FLAG_UNITS) is None
