"""The embedding and the head: what a tie between them shares, and how many tokens they have."""

import numpy as np

from lorafleet_adapters.artifact import BIAS, LOW_RANK_A, LOW_RANK_B, REPLACE, ROW_IDS, ROWS, Parts
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading.config import LoraConfig
from lorafleet_adapters.reading.tensors import ModuleTensors
from lorafleet_adapters.refusal import invalid, unsupported


def copy_tied_tensors(found: dict[str, ModuleTensors], config: LoraConfig) -> None:
    """Gives both modules what PEFT shares on a tied base, so that each stands alone."""
    embedding, head = (found.setdefault(name, ModuleTensors(name)) for name in (EMBEDDING, HEAD))
    # The two are one parameter, so a weight that is loaded into either is loaded into both.
    shared = head.parts.get(REPLACE, embedding.parts.get(REPLACE))
    if shared is not None:
        embedding.parts[REPLACE] = head.parts[REPLACE] = shared
    if config.head_copies_embedding:
        if (trained := head.trained_copy or embedding.trained_copy) and REPLACE in trained:
            embedding.trained_copy[REPLACE] = head.trained_copy[REPLACE] = trained[REPLACE]
        has_pair = LOW_RANK_A in embedding.parts and not embedding.parameter
        if has_pair and LOW_RANK_A not in head.parts and not head.trained_copy:
            head.parts[LOW_RANK_A] = embedding.parts[LOW_RANK_B].T
            head.parts[LOW_RANK_B] = embedding.parts[LOW_RANK_A].T
    if ROWS in embedding.parts and ROWS not in head.parts and not head.trained_copy:
        head.parts |= {part: embedding.parts[part] for part in (ROW_IDS, ROWS)}


def size_of(parts: dict[str, Parts], base: BaseDescription) -> int:
    """The adapter's vocabulary size.

    No config records a resize. It shows in saved weights, or in the ids of trained tokens.
    """
    embedding, head = both = [parts.get(module, {}) for module in (EMBEDDING, HEAD)]
    whole = [
        len(own[REPLACE]) - spare
        for own, spare in ((embedding, _spare_embedding_rows(base)), (head, 0))
        if REPLACE in own and own[REPLACE].ndim == 2
    ]
    largest = max((int(own[ROW_IDS][-1]) for own in both if ROWS in own), default=0)
    if whole and largest >= whole[0]:
        raise invalid(f"the token {largest} is trained, in a vocabulary of {whole[0]}.")
    if whole or not any(ROWS in own for own in both):
        return whole[0] if whole else base.vocab_size
    # With trained tokens, PEFT may save no whole weight even though it adapts the head.
    return max(base.vocab_size, largest + 1, len(head.get(LOW_RANK_B, ())))


def check_resize(parts: dict[str, Parts], size: int, base: BaseDescription) -> None:
    """Checks that an adapter which resizes the vocabulary has every value for its new tokens."""
    if size == base.vocab_size:
        return
    resized = f"this adapter resizes the vocabulary from {base.vocab_size} to {size}"
    if _spare_embedding_rows(base):
        raise unsupported(f"{resized}, on a base whose embedding and head differ in size")
    for module, shape in (base.other_weights | base.parameters).items():
        if module != EMBEDDING and shape[:1] == [base.vocab_size]:
            raise unsupported(f"{resized}, on a base whose {module} has a row for each token too")
    for module in (EMBEDDING, HEAD):
        own = parts.get(module, {})
        given = np.count_nonzero(own[ROW_IDS] >= base.vocab_size) if ROWS in own else 0
        if REPLACE not in own and base.vocab_size + given < size:
            raise invalid(
                f"this adapter grows the vocabulary from {base.vocab_size} to {size}, but lacks "
                f"new rows of {module}, which PEFT would fill at random. Train with "
                f"{module} in modules_to_save, or save with save_embedding_layers=True."
            )
    if HEAD in base.biases and BIAS not in parts.get(HEAD, {}):
        raise invalid(f"{resized}, but lacks {HEAD}'s bias. Train with {HEAD} in modules_to_save.")


def _spare_embedding_rows(base: BaseDescription) -> int:
    """Some bases embed tokens that they never generate, such as an image's placeholder."""
    return base.other_weights[EMBEDDING][0] - base.vocab_size
