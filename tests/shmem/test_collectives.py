"""Init, finalize and allocation, when PEs agree and when they do not."""

import os
import re
import threading
import time

import numpy as np
import pytest

from moeway import shmem
from support import harness, pes


def message_of(call, kind=RuntimeError):
    return harness.error_of(call, kind)


def test_pes_that_disagree_all_get_the_same_error_and_go_on():
    def body(pe):
        odd, arrays = pe == 2, [shmem.malloc(8), shmem.malloc(8)]
        messages = [
            message_of(lambda: shmem.malloc(128 if odd else 64)),
            message_of(lambda: shmem.malloc(4, np.float32 if odd else np.int32)),
            message_of(lambda: shmem.malloc(1 << 50 if odd else 64)),
            message_of(lambda: shmem.free(arrays[odd])),
        ]
        array = shmem.malloc(1, np.int32)
        shmem.barrier_all(shmem.put(array, pe, (pe + 1) % 3))
        assert shmem.view(array)[0] == (pe - 1) % 3
        assert not any(shmem.view(each).any() for each in arrays)
        return messages

    first, *others = pes.run(body)
    assert others == [first, first]
    patterns = [
        "shmem.malloc: ranks disagree: rank 0 calls malloc of 64 bytes .* rank 2 .* of 128 bytes",
        r"int32\[4\].* rank 2 .*float32\[4\]",
        f"rank 2 calls malloc of {1 << 50} bytes",
        "rank 0 calls free of allocation 0.* rank 2 calls free of allocation 1",
    ]
    for pattern, message in zip(patterns, first, strict=True):
        assert re.search(pattern, message), message


def test_a_call_of_another_kind_is_a_disagreement():
    def body(pe):
        return message_of(lambda: shmem.barrier_all() if pe else shmem.malloc(1)).split(": ", 1)[1]

    (message,) = set(pes.run(body, 2))
    assert re.search("rank 0 calls malloc .* but rank 1 calls barrier_all", message)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"n_pes": 3}, "rank 0 calls init with n_pes=2 .* but rank 1 calls init with n_pes=3"),
        ({"heap_size": "2M"}, "rank 0 .* heap of 1048576 bytes, but rank 1 .* of 2097152 bytes"),
    ],
)
def test_pes_that_disagree_on_init_all_get_the_same_error(odd, message):
    unique_id = shmem.get_unique_id()

    def body(pe):
        options = {"n_pes": 2, "heap_size": "1M", **(odd if pe else {})}
        return message_of(lambda: shmem.init(unique_id, pe=pe, **options))

    (found,) = set(pes.on_threads(body, 2))
    assert re.search(message, found)


def test_exhaustion_gives_the_size_that_would_do_and_the_setting():
    def fill(pe):
        shmem.malloc(600_000)
        return message_of(lambda: shmem.malloc(700_000), MemoryError)

    (message,) = set(pes.run(fill, 2, heap_size="1M"))
    needed = int(re.search(r"it needs (\d+) bytes: .*MOEWAY_HEAP_SIZE", message)[1])

    def fit(pe):
        for size in (600_000, 700_000):
            shmem.view(shmem.malloc(size))[:] = 1

    pes.run(fit, 2, heap_size=needed)
    pes.run(fill, 2, heap_size=needed - 1)


def test_bad_inits_are_refused():
    used = shmem.get_unique_id()
    shmem.init(used, pe=0, n_pes=1)
    shmem.finalize()
    shmem.finalize()
    fresh = shmem.get_unique_id
    cases = [
        (ValueError, "has been used already", lambda: shmem.init(used, pe=0, n_pes=1)),
        (ValueError, "not the 128 bytes", lambda: shmem.init(bytes(128), pe=0, n_pes=1)),
        (ValueError, "not the 128 bytes", lambda: shmem.init(fresh()[:-1], pe=0, n_pes=1)),
        (ValueError, "not pe=2 and n_pes=2", lambda: shmem.init(fresh(), pe=2, n_pes=2)),
        (ValueError, "both pe and n_pes", lambda: shmem.init()),
        (RuntimeError, "cannot find each other", lambda: shmem.init(pe=0, n_pes=100)),
        (MemoryError, "it needs", lambda: shmem.init(fresh(), pe=0, n_pes=1, heap_size=64)),
    ]
    for kind, message, call in cases:
        with pytest.raises(kind, match=message):
            call()
    assert not shmem.is_initialized()


def test_an_absent_pe_and_a_second_with_one_number_are_named():
    unique_id = shmem.get_unique_id()
    with pes.timeout(0.05), pytest.raises(TimeoutError, match="waiting for rank 1"):
        shmem.init(unique_id, pe=0, n_pes=2)
    with pytest.raises(ValueError, match="has joined as PE 0 already"):
        shmem.init(unique_id, pe=0, n_pes=2)


def test_init_can_be_tried_again_after_a_timeout():
    for _ in range(2):
        with pes.timeout(0.05), pytest.raises(TimeoutError, match="waiting for rank 1"):
            shmem.init(pe=0, n_pes=2)

    def body(pe):
        shmem.init(pe=pe, n_pes=2)
        number = shmem.my_pe()
        shmem.finalize()
        return number

    assert pes.on_threads(body, 2) == [0, 1]


def test_all_threads_of_a_process_act_as_its_one_pe():
    shmem.init(shmem.get_unique_id(), pe=0, n_pes=1)
    try:
        assert pes.on_threads(lambda _: shmem.n_pes(), 2) == [1, 1]
    finally:
        shmem.finalize()


def test_two_jobs_never_meet():
    both_are_up = threading.Barrier(4, timeout=60)

    def job(number):
        def body(pe):
            array = shmem.malloc(1, np.int64)
            both_are_up.wait()
            shmem.barrier_all(shmem.atomic_add(array, 10**number, 1 - pe))
            both_are_up.wait()
            return shmem.view(array)[0]

        return pes.run(body, 2)

    assert pes.on_threads(job, 2) == [[1, 1], [10, 10]]


def test_finalize_and_init_again_leak_nothing():
    def usage():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:moeway")

    def body(pe):
        array = shmem.malloc(1 << 20)
        assert not shmem.view(array).any()
        shmem.barrier_all()
        shmem.put(array, np.ones(1 << 20, np.uint8), 0)

    pes.run(body)
    before = usage()
    for n_pes in (2, 3, 1) * 4:
        pes.run(body, n_pes)
    assert all(now <= then for now, then in zip(usage(), before, strict=True))


def test_a_wait_gives_up_its_core():
    def body(pe):
        time.sleep(0.5 * pe)
        start = time.thread_time()
        shmem.barrier_all()
        return time.thread_time() - start

    assert pes.run(body, 2)[0] < 0.1
