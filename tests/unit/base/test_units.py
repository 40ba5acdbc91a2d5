import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.base.units import format_bytes, format_duration, parse_bytes, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30s", 30), ("1h30m", 5400), ("250ms", 0.25), (" 1m 30s ", 90), ("1.5", 1.5), ("0", 0)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "size"),
    [("2Gi", 2 << 30), ("2GiB", 2 << 30), ("1.5 Mi", 3 << 19), ("1e3", 1000), ("5M", 5_000_000)],
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["", "-1", "s", "1x", "nan", "inf", "1,5", "٣"])
@pytest.mark.parametrize("parse", [parse_duration, parse_bytes])
def test_nonsense_is_refused_with_an_example(parse, text):
    with pytest.raises(ValueError, match="write it like"):
        parse(text)


def test_a_size_in_thousandths_or_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="write Mi"):
        parse_bytes("512m")
    with pytest.raises(ValueError, match="too large"):
        parse_bytes("9Ei")


@given(st.integers(0, 1 << 50))
def test_a_formatted_size_reads_back_closely(size):
    assert parse_bytes(format_bytes(size)) == pytest.approx(size, rel=0.05)


@given(st.integers(0, 3599))
def test_a_formatted_duration_under_an_hour_reads_back_exactly(seconds):
    assert parse_duration(format_duration(seconds)) == seconds
