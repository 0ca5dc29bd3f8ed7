import os
import signal
from pathlib import Path

import numpy as np
import pytest
from support import first_time, run_script, until, write_tar

import shardmr as smr
from shardmr.common.errors import SampleError

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def filled(count, then=lambda number: None):
    def fill(sample):
        then(sample["n"])
        return np.full(50_000, sample["n"], np.int32), sample["n"]

    return smr.from_items([{"n": n} for n in range(count)]).map(fill)


def segments():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines if "shardmr-batch" in line]


def is_shared(address):
    return any(address in segment for segment in segments())


def test_batches_arrive_in_a_few_segments_that_leave_nothing_behind():
    before, shared = len(segments()), []
    for values, numbers in filled(400).loader(2, workers=2, format="numpy"):
        assert (values == numbers[:, None]).all() and values.flags.writeable
        shared.append(is_shared(values.ctypes.data))
        assert len(segments()) <= before + 28
    assert sum(shared) > 190
    del values, numbers
    until(lambda: len(segments()) <= before)


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_a_kept_batch_or_a_view_of_one_is_never_overwritten(format):
    loader = filled(160).loader(2, workers=2, format=format)
    kept = [(values[1, 5:], int(numbers[1])) for _ in range(2) for values, numbers in loader]
    assert len(kept) == 160 and all((view == number).all() for view, number in kept)


def test_a_worker_that_is_killed_halfway_through_a_batch_loses_nothing(tmp_path):
    def die_once(number):
        if number == 61 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    batches = list(filled(100, die_once).loader(4, workers=2, format="numpy"))
    assert sorted(np.concatenate([values.max(1) for values, _ in batches])) == list(range(100))
    assert all((values == numbers[:, None]).all() for values, numbers in batches) and (tmp_path / "killed").exists()


def test_batches_that_grow_or_find_no_shared_memory_come_through_the_socket(tmp_path):
    source = """
        import resource, signal
        import numpy as np
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        growing = smr.from_items([{"n": n} for n in range(60)]).map(lambda s: (np.full(s["n"] * 5000, s["n"]), s["n"]))
        print(sum((a == n).all() and a.size == n * 5000 for a, n in growing.loader(1, workers=1, format="numpy")))
    """
    assert run_script(tmp_path, source)[0] == "[60]\n"


def test_a_forked_process_keeps_its_batch(tmp_path):
    source = """
        import numpy as np
        data = smr.from_items([{"n": n} for n in range(200)]).map(lambda s: (np.full(50_000, s["n"]), s["n"]))
        wait, release = os.pipe()
        for step, (values, numbers) in enumerate(data.loader(1, workers=1, format="numpy")):
            if step == 5 and not (child := os.fork()):
                number = int(values[0, 0])
                os.read(wait, 1)
                os._exit(int((values != number).any()))
        os.write(release, b"!")
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(tmp_path, source)[0] == "0\n"


def test_fields_that_no_op_uses_are_not_decoded_but_errors_still_list_them(tmp_path):
    path = write_tar(tmp_path / "a.tar", [{"__key__": "a", "cls": b"3", "json": b"{not json"}])
    here = {"workers": 0, "format": "numpy"}
    assert [batch[0].tolist() for batch in smr.read(path).decode().to_tuple("cls").loader(1, **here)] == [[3]]
    with pytest.raises(SampleError, match=r"cls.*json"):
        list(smr.read(path).to_tuple("txt").loader(1, **here))
    with pytest.raises(SampleError, match="json"):
        list(smr.read(path).decode().map(dict).to_tuple("cls").loader(1, **here))
