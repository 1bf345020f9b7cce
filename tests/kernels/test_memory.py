import psutil
import pytest
import torch

from lorafleet_kernels import memory

CPU = torch.device("cpu")


def test_a_lasting_tensor_keeps_its_pages_while_any_view_of_it_lives():
    tail = memory.lasting((3, 1 << 20), torch.bfloat16, CPU).fill_(3)[2]
    memory.lasting((3, 1 << 20), torch.bfloat16, CPU).fill_(4)
    assert tail.shape == (1 << 20,) and (tail == 3).all()


def test_more_than_the_machine_has_fails_as_torch_does():
    with pytest.raises(RuntimeError, match="allocate"):
        memory.lasting((1 << 60,), torch.float32, CPU)


def test_copies_in_slabs_are_aligned_and_never_overlap(monkeypatch):
    monkeypatch.setattr(memory, "_SLAB_BYTES", 256)
    slabs, kinds = memory.Slabs(), (torch.uint8, torch.float32, torch.bfloat16, torch.int32)
    given = [torch.randint(100, (rows, 3)).to(kind) for rows in (1, 7, 40) for kind in kinds]
    copies = [slabs.copy(tensor) for tensor in given]
    assert all(map(torch.equal, given, copies))
    assert all(copy.data_ptr() % 64 == 0 for copy in copies)


def test_huge_pages_take_no_more_than_the_tensors_do():
    size, process = (2 << 20) + 4096, psutil.Process()
    before = process.memory_info().rss
    held = [memory.lasting((size,), torch.uint8, CPU).fill_(1) for _ in range(30)]
    assert process.memory_info().rss - before < 1.3 * size * len(held)
