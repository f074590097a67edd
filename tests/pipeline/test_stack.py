from resource import RUSAGE_SELF, getrusage

from scdimred.pipeline.stack import with_stack_room


def descend(depth):
    return depth and descend(depth - 1)


def test_deep_calls_map_no_new_memory():
    @with_stack_room
    def page_faults(rounds):
        before = getrusage(RUSAGE_SELF).ru_minflt
        for _ in range(rounds):
            descend(600)
        return getrusage(RUSAGE_SELF).ru_minflt - before

    assert page_faults(2000) < 2000  # without the room, each round has about ten
