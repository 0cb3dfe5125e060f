import contextlib
import os
import threading
import time

import pytest

import splice

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="This system has no fork.")


def holds_in_a_child(condition):
    pid = os.fork()
    if not pid:
        status = 1
        try:
            answers = []
            thread = threading.Thread(target=lambda: answers.append(condition()), daemon=True)
            thread.start()
            thread.join(20)
            status = 0 if answers == [True] else 1
        finally:
            os._exit(status)
    return os.waitpid(pid, 0)[1] == 0


def while_held(lock, work):
    """Start a thread that calls `work` with the lock held, and return it once it has the lock."""
    entered = threading.Event()

    def hold():
        with lock:
            entered.set()
            work()

    thread = threading.Thread(target=hold)
    thread.start()
    entered.wait()
    return thread


@needs_fork
def test_a_child_finds_the_lock_open_and_its_state_reset():
    state, done = ["the parent's"], threading.Event()
    lock = splice.ForkSafeLock(in_child=state.clear)
    thread = while_held(lock, done.wait)

    def is_empty():
        with lock:
            return not state

    try:
        assert holds_in_a_child(is_empty)
    finally:
        done.set()
        thread.join()
    assert state == ["the parent's"]


@needs_fork
def test_a_fork_waits_for_a_lock_that_delays_it_and_then_gives_it_back():
    lock, steps = splice.ForkSafeLock(delays_forks=True), []
    while_held(lock, lambda: (time.sleep(0.1), steps.append("finished")))
    assert holds_in_a_child(lambda: steps == ["finished"])
    while_held(lock, lambda: None).join()


@needs_fork
def test_a_fork_waits_for_as_long_as_the_locks_function_says():
    busy = ["work"]
    lock = splice.ForkSafeLock(delays_forks=lambda: bool(busy))
    threading.Timer(0.1, busy.clear).start()
    assert holds_in_a_child(lambda: not busy)
    del lock


def test_the_lock_works_in_an_exit_stack():
    lock, steps = splice.ForkSafeLock(), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock)
        thread = threading.Thread(target=lambda: while_held(lock, lambda: steps.append("other")).join())
        thread.start()
        time.sleep(0.05)
        steps.append("holder")
    thread.join()
    assert steps == ["holder", "other"]


def test_waiting_lets_another_thread_have_the_lock():
    lock, steps = splice.ForkSafeLock(), []
    thread = while_held(lock, lambda: (lock.wait_for(lambda: bool(steps)), steps.append("waiter")))
    with lock:
        steps.append("other")
    thread.join()
    assert steps == ["other", "waiter"]
