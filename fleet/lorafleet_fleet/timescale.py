"""One scale for the long waits, so that tests of real processes need not sit through them."""

import os

VARIABLE = "_LORAFLEET_TIME_SCALE"  # for tests only, and no part of the public surface


def scaled(seconds: float) -> float:
    """The length of a period or a lease in this process: `seconds`, unless a test has set a scale.

    Do not scale the deadline of a single call, which a busy machine would then miss.
    """
    return seconds * float(os.environ.get(VARIABLE, 1))
