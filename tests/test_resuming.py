import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from downscaling.forecasting.writing import save_fields, saved_fields, saved_times
from downscaling.runtime.resuming import Parts, fingerprint


def contents(parts):
    return {name: list(part.pieces()) for name, part in parts.finished().items()}


@given(st.lists(st.dictionaries(st.text(max_size=3), st.lists(st.binary(max_size=9), max_size=3)), max_size=3))
def test_the_latest_part_of_each_name_is_read_back(tmp_path_factory, jobs):
    parts = Parts.beside(tmp_path_factory.mktemp("parts") / "a.nc", "same")
    for job in jobs:
        parts.save(job.items())
    assert contents(parts) == {name: pieces for job in jobs for name, pieces in job.items()}
    assert not dataclasses.replace(parts, fingerprint="other").finished()


def test_a_part_that_was_interrupted_is_not_finished(tmp_path):
    def interrupted():
        yield b"first"
        raise KeyboardInterrupt

    parts = Parts.beside(tmp_path / "a.nc", "same")
    with pytest.raises(KeyboardInterrupt):
        parts.save([("whole", [b"a", b"b", b"c"]), ("cut", interrupted())])
    assert contents(parts) == {"whole": [b"a", b"b", b"c"]}
    assert list(parts.finished()["whole"].pieces({0, 2})) == [b"a", b"c"]


def test_a_damaged_log_gives_exactly_the_parts_before_the_damage(tmp_path):
    saved = [(str(time), [bytes([time, field] * 9) for field in range(2)]) for time in range(3)]
    parts = Parts.beside(tmp_path / "a.nc", "same")
    whole = (log := parts.save(saved)).read_bytes()
    for place in range(len(whole)):
        flipped = whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        for damaged in flipped, whole[:place]:
            log.write_bytes(damaged)
            assert contents(parts) == dict(saved[: 3 * place // len(whole)])
    log.write_bytes(whole + bytes(100))  # A crash may leave zeros.
    assert contents(parts) == dict(saved)


def test_a_fingerprint_follows_the_fields_and_never_the_repr():
    hidden = dataclasses.make_dataclass("Hidden", [("value", int, dataclasses.field(repr=False))])
    renamed = dataclasses.make_dataclass("Renamed", ["value"])
    assert fingerprint(hidden(1)) == fingerprint(renamed(1)) != fingerprint(hidden(2))
    values = np.zeros(10_000)  # Its repr leaves out the middle.
    assert fingerprint(values) != fingerprint(np.where(np.arange(10_000) == 5000, 1.0, values))
    with pytest.raises(TypeError, match="has no fingerprint"):
        fingerprint(object())


def test_the_fields_of_times_that_are_drawn_together_or_twice_are_read_back_once(tmp_path):
    def fields(times):
        return [(time, number, bytes([time, number])) for number in range(2) for time in times]

    parts = Parts.beside(tmp_path / "a.nc", "same")
    save_fields(parts, iter(fields([0, 1]) + fields([2])), fields_per_time=2)
    save_fields(parts, iter(fields([1, 4])), fields_per_time=2)
    assert sorted(saved_fields(saved_times(parts))) == sorted(fields([0, 1, 2, 4]))
