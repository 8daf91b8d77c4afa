"""A history's arithmetic, against a run that is counted one step at a time."""

from hypothesis import given
from hypothesis import strategies as st

from pretrain.checkpoint.phases import Phase, StoredSource, continued, phase_of

SIZES = st.tuples(st.integers(1, 3), st.sampled_from([8, 16]), st.sampled_from([1.0, 2.0]))
STARTS = st.tuples(SIZES, st.integers(1, 4), st.none() | st.integers(0, 30))


@given(st.lists(STARTS, min_size=1, max_size=8))
def test_any_changes_resumes_and_rewinds(starts):
    saved, steps = [], []  # for each step: its checkpoint's phases, and its sizes and sequences
    for number, (sizes, count, rewind) in enumerate(starts):
        if rewind is not None:
            del saved[rewind + 1 :], steps[rewind + 1 :]
        batch, length, weight = sizes
        source = StoredSource("ab12", weight, 0, f"moved/{number}")
        wanted = Phase(0, batch, length, "concatenate", {"web": source}, {})
        here = {"web": {"taken": len(steps)}}
        phases = continued(saved[-1], len(steps), here, wanted) if saved else [wanted]
        for _ in range(count):
            first = steps[-1][1].stop if steps and steps[-1][0] == sizes else 0
            steps.append((sizes, range(first, first + batch)))
            saved.append(phases)

    assert phases[-1].sources["web"].path == f"moved/{number}"
    assert len(phases) == sum(sequences.start == 0 for _, sequences in steps)
    tokens = 0
    for step, ((batch, length, _), sequences) in enumerate(steps, 1):
        tokens, phase = tokens + batch * length, phase_of(phases, step)
        assert (phase.tokens(step), phase.sequences(step)) == (tokens, sequences)
        if sequences.start == 0 and step > 1:
            assert phase.origin == {"web": {"taken": step - 1}}
