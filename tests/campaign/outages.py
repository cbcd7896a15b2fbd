"""An S3 server that misbehaves at random, and one that restarts in the middle of an upload."""

import random
import threading
import time
from collections import Counter

import streamckpt
from tests.support import runs
from tests.support.compare import assert_same
from tests.support.proxy import proxy

FAULTS = ("throttle", "crash", "reset", "lose reply", "time-out")


def version(number):
    return {"noise": runs.noise(number // 2, 5 << 19), "number": number}


def _saves(url, count, options):
    settings = {"keep": 2, "incremental": True, "daemon": False, "storage_options": options}
    with streamckpt.Checkpointer(url, state := {}, **settings) as ckpt:
        for number in range(count):
            state.update(version(number))
            ckpt.save(number * 3 // 4).wait()  # Some steps are saved twice.
            assert_same(streamckpt.load(url, storage_options=options).state, version(number))


def campaign(server, url, count, seed=0):
    """One request in ten fails, and the reply to every other commit is lost."""
    runs.put(f"{url}-warm", "up", bytes(1 << 20))  # A new server takes many seconds over its first real write.
    chance, counts, lock = random.Random(seed), Counter(), threading.Lock()

    def decide(method, path, headers):
        with lock:
            fault = chance.choice(FAULTS) if chance.random() < 0.1 else None
            if method == "PUT" and "meta.json" in path and chance.random() < 0.5:
                fault = "lose reply"
                counts["of which to a commit"] += 1
            counts[fault or "requests unharmed"] += 1
        if fault == "time-out":
            time.sleep(1.2)
        return "reset" if fault == "time-out" else fault

    with proxy(server, decide) as options:
        _saves(url, count, options | {"config_kwargs": {"read_timeout": 1}})
    assert len(streamckpt.checkpoints(url)) == 2
    return counts


def restart(server, url):
    restarts = []

    def decide(method, path, headers):
        if "partNumber=2" in path and not restarts:
            restarts.append(threading.Thread(target=server.restart))
            restarts[0].start()
            return "reset"
        return None

    with proxy(server, decide) as options:
        _saves(url, 3, options)
    restarts[0].join()
    return Counter({"server restarts": 1})
