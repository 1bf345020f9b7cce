"""Inputs for the parsers. FUZZ_EXAMPLES=5000 makes a long run."""

import os

from hypothesis import strategies as st

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 100))
_WORDS = st.sampled_from(["", "q_proj", "lm_head", "all-linear", "LORA", "auths", "\ud800"])
JSON = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 4, 0.5, 10**400, float("inf"), float("nan")]) | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=4,
)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.characters(codec="utf-8"), max_size=8).map("".join)


@st.composite
def damaged(draw, data, within=1 << 20, pieces=st.binary(min_size=1, max_size=4)):  # noqa: B008
    """With a few places among its first bytes overwritten, added to, or cut off."""
    for _ in range(draw(st.integers(1, 3))):
        place, piece = draw(st.integers(0, min(len(data), within))), draw(pieces)
        replaced = draw(st.sampled_from([len(piece), len(piece), 0, len(data)]))
        data = data[:place] + piece + data[place + replaced :]
    return data
