import gc
import weakref

from megatron.data.forking import end_workers, fork_workers


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_worker_frees_its_own_garbage_and_none_of_its_parents():
    def serve(_, pipe):
        own = weakref.ref(Cycle())
        gc.collect()
        pipe.send((parents() is not None, own() is None))

    gc.disable()
    try:
        parents = weakref.ref(Cycle())
        workers = fork_workers(serve, 1, duplex=False)
    finally:
        gc.enable()
    try:
        assert workers[0].pipe.recv() == (True, True)
    finally:
        end_workers(workers)
