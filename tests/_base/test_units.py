import contextlib
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elbowroom._base.errors import UserError
from elbowroom._base.units import Size, parse_devices, parse_duration, parse_gpus, parse_size

GIB = 1 << 30
repeatable = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize("text", ["20G", "20g", "20GiB", "20 GB", " 20Gi ", "20\u00a0G", "20480M", "20.G"])
def test_spellings_of_one_size(text):
    assert parse_size(text) == Size(bytes=20 * GIB)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_size, "0.5G", Size(bytes=GIB // 2)),
        (parse_size, "50%", Size(fraction=0.5)),
        (parse_size, "100 %", Size(fraction=1.0)),
        (parse_duration, "90s", 90),
        (parse_duration, "1h30m", 5400),
        (parse_duration, "1 hour 30 min", 5400),
        (parse_duration, "1.5D", 129600),
        (parse_duration, "500ms", 0.5),
        (parse_duration, "0", 0),
        (parse_duration, "0s", 0),
        (parse_duration, "Never", math.inf),
        (parse_gpus, "8G", (8 * GIB,)),
        (parse_gpus, "2x8G, 1X4GiB", (8 * GIB, 8 * GIB, 4 * GIB)),
        (parse_gpus, "16x1G", (GIB,) * 16),
        (parse_devices, "2, 0", (2, 0)),
    ],
)
def test_values(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_size, "20", "20M or 20G"),
        (parse_size, "0", "above zero"),
        (parse_size, "0.0000001K", "above zero"),
        (parse_size, "0%", "above zero"),
        (parse_size, "-1G", "negative"),
        (parse_size, "nanG", "not a size"),
        (parse_size, "", "not a size"),
        (parse_size, "101%", "at most 100%"),
        (parse_size, "1,5G", "comma"),
        (parse_size, "99999T", "check the unit"),
        (parse_size, "9" * 5000 + "G", "too long"),
        (parse_duration, "90", "90s, 90m or 90h"),
        (parse_duration, "1h30", "not a duration"),
        (parse_duration, "1m30m", "not a duration"),
        (parse_duration, "2w", "not a duration"),
        (parse_duration, "-5s", "negative"),
        (parse_duration, "99999d", "never"),
        (parse_gpus, "17x1G", "1 to 16"),
        (parse_gpus, "16x1G,1G", "1 to 16"),
        (parse_gpus, "0x1G", "1 to 16"),
        (parse_gpus, "2x50%", "2x8G"),
        (parse_gpus, "1", "2x8G"),
        (parse_devices, "0,0", "twice"),
        (parse_devices, "0,", "like 0,2"),
        (parse_devices, "cuda:0", "like 0,2"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_refusals_name_the_fix(parse, text, message):
    with pytest.raises(UserError, match=message):
        parse(text)


@repeatable
@given(st.integers(1, 1024), st.integers(0, 3), st.sampled_from(["", "B", "iB"]))
def test_units_are_binary(number, power, suffix):
    assert parse_size(f"{number}{'KMGT'[power]}{suffix}") == Size(bytes=number * 1024 ** (power + 1))


@repeatable
@given(st.integers(0, 10**7))
def test_a_duration_is_the_sum_of_its_parts(total):
    assert parse_duration(f"{total // 86400}d{total // 3600 % 24}h{total // 60 % 60}m{total % 60}s") == total


@repeatable
@given(st.text() | st.text("019.,-x%GgMihms \n"))
def test_any_text_gives_a_value_or_one_line(text):
    for parse in (parse_size, parse_duration, parse_gpus, parse_devices):
        try:
            parse(text)
        except UserError as refusal:
            assert str(refusal).isprintable()
    with contextlib.suppress(UserError):
        size = parse_size(text)
        assert (size.bytes > 0) != (size.fraction > 0)
