import copy
import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trajectories as tj

from ..helpers import assert_same, everything
from .common import assert_same_traces, filled, put_together, take_apart


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "replay"


@pytest.fixture(scope="module")
def sound(path):
    sampler = tj.MetaSampler(one=tj.MultiBatchSampler(tj.BatchSampler(batch_size=2, seed=0), 2))
    transform = tj.Compose(tj.Normalize("reward"), tj.RandomShift(1, names=[("state", "pixels")]))
    tj.Trajectory(filled(), sampler, transform=transform).save(path)
    return path.read_bytes()


def load(path, data, mmap=False):
    path.unlink()
    path.write_bytes(data)
    return tj.load(path, mmap=mmap)


def refusal(path, data, mmap=False):
    with pytest.raises(tj.CheckpointError, match=re.escape(str(path))) as caught:
        load(path, data, mmap)
    return str(caught.value)


def test_the_format_is_as_documented(sound):
    assert put_together(*take_apart(sound)) == sound


@pytest.mark.parametrize("mmap", [False, True])
def test_a_flipped_bit_in_any_byte_is_refused(path, sound, mmap):
    for index in range(mmap, len(sound), 2):
        data = bytearray(sound)
        data[index] ^= 1 << index % 7
        refusal(path, data, mmap)


@given(st.data(), st.binary(max_size=12), st.booleans())
def test_a_spliced_checkpoint_loads_equal_or_is_refused(path, sound, data, splice, mmap):
    begin = data.draw(st.integers(0, len(sound)))
    end = data.draw(st.sampled_from([begin, begin + len(splice), len(sound)]))
    mutant = sound[:begin] + splice + sound[end:]
    if mutant == sound:
        assert_same_traces(load(path, mutant, mmap).traces, filled())
    else:
        refusal(path, mutant, mmap)


def places(node, trail=()):
    yield trail
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places(node[key], (*trail, key))


LIES = [None, True, -1, 0, 1, 7, 10**12, 2**63, 10**400, 0.5, float("nan"), "../x", [], [9], {}]


def test_a_header_that_lies_with_good_checksums_is_refused_or_harmless(path, sound):
    header, tensors = take_apart(sound)
    loaded, rewards = 0, filled()["reward"].tolist()
    for *trail, key in list(places(header))[2:]:
        for lie in LIES:
            node = mutant = copy.deepcopy(header)
            for step in trail:
                node = node[step]
            node[key] = lie
            try:
                traces = load(path, put_together(mutant, tensors), mmap=lie != 7)
            except (tj.CheckpointError, MemoryError) as error:
                assert str(path) in str(error)  # noqa: PT017
            else:
                loaded += 1
                traces = getattr(traces, "traces", traces)
                assert traces["reward"].tolist() == rewards, (trail, key, lie)
    assert loaded  # some are no lie: a batch size of 7


def is_possible(name, values, index, traces):
    """Whether pushes could have left this changed value. Both streams of `filled` are sound."""
    if name == "masses":  # any mass of a step
        marks = np.frombuffer(traces["marks"], np.int8)
        return 0 <= values[index] <= 2e280 * (marks[index] & 1)
    if name == "streams":  # any status and any count of cuts
        return (index % 5 == 3 and 0 <= values[index] <= 3) or (
            index % 5 == 4 and 0 <= values[index] < 2**59
        )
    return name == "marks" and values[index] == 7  # any episode may have kept its stack


@pytest.mark.parametrize("name", ["streams", "marks", "episodes", "masses"])
def test_counters_and_marks_that_lie_are_refused_unless_pushes_could_have_made_them(
    path, sound, name
):
    header, tensors = take_apart(sound)
    truth = np.frombuffer(tensors[name], np.int8 if name == "marks" else np.int64)
    expected, wrongly = everything(tj.MultiStepSampler(n=50, batch_size=1), filled()), []
    for index, bits in itertools.product(range(len(truth)), [1, 2, 3, 4, -1, 2**62 + 8]):
        values = truth.copy()
        values[index] ^= np.int64(bits).astype(values.dtype)
        try:
            run = load(path, put_together(header, tensors | {name: values.tobytes()}), index % 2)
        except tj.CheckpointError:
            continue
        batch = everything(tj.MultiStepSampler(n=50, batch_size=1), run.traces)
        assert_same((batch.state, batch.next_state), (expected.state, expected.next_state))
        if not is_possible(
            name, values.view(float) if name == "masses" else values, index, tensors
        ):
            wrongly.append((index, bits))
    # All that can hide is whether the oldest step of the wrapped stream began its episode.
    assert [bits for _, bits in wrongly] == [2] * (name == "marks"), wrongly


def test_each_cause_is_named(path, sound):
    header, tensors = take_apart(sound)
    header["__metadata__"]["version"] = "5"
    assert "version '5'" in refusal(path, put_together(header, tensors))
    assert "cut short" in refusal(path, sound[:-1])
    assert "cut short" in refusal(path, sound[:100])
    assert "checksum" in refusal(path, sound[:-99] + b"x" + sound[-98:])
    assert "does not begin as a checkpoint" in refusal(path, b"")


def test_what_is_no_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        tj.load(tmp_path / "missing")
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(tj.CheckpointError, match="plain file"):
            tj.load(path)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_letter_beyond_unicode_in_an_older_format_is_refused(path, mmap):
    header, tensors = take_apart((Path(__file__).parent / "format_3.safetensors").read_bytes())
    tensors['["task"]'] = np.uint32(0x110000).tobytes() + tensors['["task"]'][4:]
    path.touch()
    assert "'task' has a letter" in refusal(path, put_together(header, tensors), mmap)


@pytest.mark.parametrize(
    ("name", "damaged"),
    [
        ('["task"]', np.int32([2, 0]).tobytes()),
        ('["task"]', np.int32([-1, 0]).tobytes()),
        ('texts["task"]', b'["","abc"]'),
        ('texts["task"]', b'["", null]'),
        ('texts["task"]', b'["", 1234]'),
        ('texts["task"]', b'["",   ""]'),
        ('texts["task"]', b'{"": "ab"}'),
    ],
)
@pytest.mark.parametrize("mmap", [False, True])
def test_a_number_of_no_text_and_texts_that_do_not_fit_are_refused(path, mmap, name, damaged):
    traces = tj.CircularTraces(3, {"state": tj.Trace(), "task": tj.Trace((), "U2")})
    traces.push(state=0, next_state=1, task="ab")
    header, tensors = take_apart(traces.__getstate__()["_checkpoint"])
    path.touch()
    assert "'task'" in refusal(path, put_together(header, tensors | {name: damaged}), mmap)
