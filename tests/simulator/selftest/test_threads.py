import concurrent.futures
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from .planted import LENGTH, Gate, Rig, Scenarios, run_unordered

scenarios = Scenarios()


@scenarios.reported_as("a read by aten::sum on thread")
def only_the_worker_waited_for_a_download(rig, bug):
    with ThreadPoolExecutor(1) as pool:
        waited = run_unordered(pool, rig.download().synchronize)
        pool.submit(int)  # Finding the worker idle says nothing about its earlier tasks.
        if not bug:
            waited.result()
        assert rig.host.sum() == 2 * LENGTH


@scenarios.reported_as("a read by aten::sum on thread")
def only_the_main_thread_waited_for_a_download(rig, bug):
    downloaded, gate = rig.download(), Gate()

    def read():
        gate.pass_through()
        if not bug:
            downloaded.synchronize()
        rig.host.sum()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(read)
        downloaded.synchronize()
        gate.open()


@scenarios.reported_as("a read by an upload on stream 0 is not ordered after a write by aten::fill_")
def a_worker_fills_the_source_of_an_upload(rig, bug):
    with ThreadPoolExecutor(1) as pool:
        filled = run_unordered(pool, lambda: rig.host.fill_(3))
        if not bug:
            filled.result()
        rig.upload()


@scenarios.reported_as("race on device memory")
def a_worker_uploads_on_a_side_stream(rig, bug):
    def upload():
        with torch.cuda.stream(rig.side):
            return rig.upload()

    with ThreadPoolExecutor(1) as pool:
        uploaded = pool.submit(upload).result()
    if not bug:
        uploaded.wait()
    rig.device.sum()


@scenarios.reported_as("race on pinned memory")
def a_consumer_reads_ahead_of_its_queue(rig, bug):
    ready = queue.Queue()

    def produce():
        ready.put("nothing yet")
        rig.host.fill_(3)
        ready.put("filled")

    with ThreadPoolExecutor(1) as pool:
        run_unordered(pool, produce)
        for _ in range(1 if bug else 2):
            ready.get()
        rig.host.sum()


@scenarios.reported_as("race on pinned memory")
def a_backward_hook_reads_a_download(rig, bug):
    weight = torch.ones(1, device=rig.device.device, requires_grad=True)
    scaled = weight * 2

    def update(gradient):
        rig.host.add_(1)

    scaled.register_hook(update)
    downloaded = rig.download()
    if not bug:
        downloaded.synchronize()
    scaled.sum().backward()
    rig.host.sum()


@scenarios.each
def test_the_bug_is_reported(scenario, sim, cuda):
    scenarios.assert_reported(scenario, sim, cuda)


@scenarios.each
def test_the_fix_is_clean(scenario, cuda):
    scenario(Rig(cuda), bug=False)


def through_condition():
    condition, sent = threading.Condition(), []

    def send():
        with condition:
            sent.append(True)
            condition.notify()

    def receive():
        with condition:
            while not sent:
                condition.wait()

    return send, receive


def through(make, send, receive):
    def connect():
        channel = make()
        return lambda: send(channel), lambda: receive(channel)

    return connect


def through_future(receive):
    return through(concurrent.futures.Future, lambda future: future.set_result(None), receive)


def through_queue(make):
    return through(make, lambda items: items.put(1), lambda items: items.get())


def spin(done):
    while not done():
        pass


HAND_OFFS = {
    "Condition": through_condition,
    "Event.wait": through(threading.Event, threading.Event.set, threading.Event.wait),
    "Event.is_set": through(threading.Event, threading.Event.set, lambda event: spin(event.is_set)),
    "Semaphore": through(
        lambda: threading.Semaphore(0), lambda each: each.release(), lambda each: each.acquire()
    ),
    "Queue": through_queue(queue.Queue),
    "PriorityQueue": through_queue(queue.PriorityQueue),
    "SimpleQueue": through_queue(queue.SimpleQueue),
    "Future.result": through_future(lambda future: future.result()),
    "Future.done": through_future(lambda future: spin(future.done)),
    "futures.wait": through_future(lambda future: concurrent.futures.wait([future])),
    "Future.exception": through(
        concurrent.futures.Future,
        lambda future: future.set_exception(OSError()),
        lambda future: future.exception(),
    ),
}


@pytest.mark.parametrize("sender_first", [True, False])
@pytest.mark.parametrize("connect", HAND_OFFS.values(), ids=HAND_OFFS)
def test_a_hand_off_passes_on_the_senders_wait(connect, sender_first, cuda):
    rig, (send, receive) = Rig(cuda), connect()
    downloaded = rig.download()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(downloaded.synchronize)
        if sender_first:
            run_unordered(pool, send)
        else:
            pool.submit(threading.Event().wait, 0.02)
            pool.submit(send)
        receive()
        assert rig.host.sum() == 2 * LENGTH


def test_a_race_is_still_found_after_thousands_of_threads_and_streams(sim, cuda):
    rig = Rig(cuda)

    def round_trip():
        with torch.cuda.stream(torch.cuda.Stream()):
            rig.download().synchronize()
        rig.host.add_(1)

    for _ in range(2000):
        thread = threading.Thread(target=round_trip)
        thread.start()
        thread.join()
    assert not sim.reports()
    only_the_worker_waited_for_a_download(rig, bug=True)
    assert sim.reports()


def test_a_workers_wait_costs_the_main_thread_nothing_until_it_asks(sim, cuda):
    rig = Rig(cuda)
    sim.reset()
    sim.configure(link=rig.host.nbytes, launch=0)
    with ThreadPoolExecutor(1) as pool:
        waited = run_unordered(pool, rig.download().synchronize)
        assert sim.stats()["time"] == 0
        waited.result()
    assert (sim.stats()["time"], sim.stats()["syncs"]) == (1, 0)


def test_a_wait_in_a_backward_hook_counts_for_the_caller_of_backward(sim, cuda):
    scaled = torch.ones(1, device=cuda, requires_grad=True) * 2
    hook_threads = []

    def wait(gradient):
        hook_threads.append(threading.get_ident())
        torch.cuda.synchronize()

    scaled.register_hook(wait)
    scaled.sum().backward()
    assert hook_threads != [threading.get_ident()]
    assert sim.stats()["syncs"] == 1
