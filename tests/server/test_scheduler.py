from lorafleet_server.engine.blocks import BlockPool
from lorafleet_server.engine.request import Request, Sampling, Token
from lorafleet_server.engine.scheduler import Scheduler


def test_a_prompt_that_is_pre_empted_in_its_prefill_does_not_count_its_own_work_as_cached():
    scheduler, outputs = Scheduler(BlockPool(6), None, 2, 40, lambda *_: ""), []
    for number, (prompt, length) in enumerate([([1] * 16, 3), (list(range(80)), 1)]):
        scheduler.add(Request(id=number, prompt=prompt, sampling=Sampling(max_tokens=length)))
    while scheduler.sequences:
        batch = scheduler.next_batch()
        ending = [s for s, count in batch.items() if s.computed + count == len(s.tokens)]
        outputs += scheduler.record(batch, dict.fromkeys(ending, Token(7)))
    assert scheduler.preemptions == 1 and [output.cached_tokens for output in outputs] == [0] * 4
