"""The embedding and the head: what a tie between them shares, and how many tokens they have."""

import numpy as np

from lorafleet_adapters.artifact import LOW_RANK_A, LOW_RANK_B, REPLACE, ROW_IDS, ROWS, Parts
from lorafleet_adapters.base import BaseDescription
from lorafleet_adapters.modules import EMBEDDING, HEAD
from lorafleet_adapters.reading.config import LoraConfig
from lorafleet_adapters.reading.saved import Saved
from lorafleet_adapters.refusal import invalid


def tie(found: dict[str, Saved], settings: LoraConfig) -> None:
    """Spells out what PEFT shares on a tied base, so that an artifact's modules stand alone."""
    embedding, head = (found.setdefault(name, Saved(name)) for name in (EMBEDDING, HEAD))
    # The two are one parameter, so a weight that is loaded into either is loaded into both.
    shared = head.parts.get(REPLACE, embedding.parts.get(REPLACE))
    if shared is not None:
        embedding.parts[REPLACE] = head.parts[REPLACE] = shared
    if settings.ensure_weight_tying:
        embedding.own = head.own = head.own or embedding.own
        if LOW_RANK_A in embedding.parts and LOW_RANK_A not in head.parts and not head.own:
            head.parts[LOW_RANK_A] = embedding.parts[LOW_RANK_B].T
            head.parts[LOW_RANK_B] = embedding.parts[LOW_RANK_A].T
    if ROWS in embedding.parts and ROWS not in head.parts and not head.own:
        head.parts |= {part: embedding.parts[part] for part in (ROW_IDS, ROWS)}


def size_of(parts: dict[str, Parts], base: BaseDescription) -> int:
    """No config records a resize. It shows in saved weights, or in the ids of trained tokens."""
    both = [parts.get(module, {}) for module in (EMBEDDING, HEAD)]
    whole = [len(p[REPLACE]) for p in both if REPLACE in p and p[REPLACE].ndim == 2]
    largest = max((int(p[ROW_IDS][-1]) for p in both if ROWS in p), default=0)
    if whole and largest >= whole[0]:
        raise invalid(f"the token {largest} is trained, in a vocabulary of {whole[0]}.")
    if whole or not any(ROWS in p for p in both):
        return whole[0] if whole else base.vocab_size
    # With trained tokens, PEFT may save no whole weight even though it adapts the head.
    return max(base.vocab_size, largest + 1, len(both[1].get(LOW_RANK_B, ())))


def check_new_rows(parts: dict[str, Parts], size: int, base: BaseDescription) -> None:
    for module in (EMBEDDING, HEAD):
        own = parts.get(module, {})
        given = np.count_nonzero(own[ROW_IDS] >= base.vocab_size) if ROWS in own else 0
        if REPLACE not in own and base.vocab_size + given < size:
            raise invalid(
                f"this adapter grows the vocabulary from {base.vocab_size} to {size}, but lacks "
                f"new rows of {module}, which PEFT would fill at random. Train with "
                f"{module} in modules_to_save, or save with save_embedding_layers=True."
            )
