"""Conversations that call every method of both ports. Methods are numbered as kymo lists them."""

import struct

from perfetto_mock import pb
from serve_support import bytecode

RUNS = 1000
MAX_LENGTH = 4096
WORDS = ["linux.ftrace", "linux.perf", "linux.system_info", "track_event", "kmem_activity"]
(HELLO, COMMANDS, REGISTER, UPDATE, UNREGISTER, ADD_WRITER, REMOVE_WRITER, COMMIT, STARTED, STOPPED,
 TRIGGERS, SYNC) = range(1, 13)
(ENABLE, START, CHANGE, DISABLE, FLUSH, READ, FREE, DETACH, ATTACH, STATS, OBSERVE, QUERY,
 CAPABILITIES, CLONE) = range(1, 15)
PRODUCER, OTHER_PRODUCER, CONSUMER, OTHER_CONSUMER = range(1, 5)


def call(peer, method, *pairs, memory=False):
    return pb((peer, pb((1, pb((2, method), (5, pb((1, 1), (2, method), (3, pb(*pairs)))))),
                        (3, memory))))


def config(*more, producer=(3, "p.*")):
    return (1, pb((1, pb((1, 64))), (1, pb((1, 8), (4, 2))), (2, pb((1, pb((1, "a"))), producer)),
                  (6, pb((1, "q"), (2, 16), (3, 4))), (22, "n"), *more))


def offer(peer, name="p"):
    described = (1, pb((1, "a"), (2, 1), (3, 1), (4, 1), (7, 1)))
    return (pb((peer, pb((1, pb((3, pb((1, "ProducerPort"))))))))
            + call(peer, HELLO, (1, 4096), (3, name), (6, peer == PRODUCER), memory=True)
            + call(peer, COMMANDS) + call(peer, REGISTER, described)
            + call(peer, UPDATE, described))


def write():
    packet = pb((8, 1), (11, pb((9, 3), (23, "x"))))
    chunk = struct.pack("<IIIHHB", 1 << 28 | 3, 0, 0, 1, 1, len(packet)) + packet
    return (call(PRODUCER, STARTED, (1, 1)) + call(PRODUCER, ADD_WRITER, (1, 1), (2, 1))
            + pb((PRODUCER, pb((4, 0), (5, chunk))))
            + call(PRODUCER, COMMIT, (1, pb((1, 0), (2, 0), (3, 1)))))


def triggers(mode):
    return (17, pb((1, mode), (3, 99999), (2, pb((1, "t"), (2, "p")))))


def seeds():
    flushed, fire = call(PRODUCER, COMMIT, (3, 9)), call(PRODUCER, TRIGGERS, (1, "t"))
    ending = (call(CONSUMER, DISABLE) + call(PRODUCER, STOPPED, (1, 1)) + call(CONSUMER, READ)
              + call(CONSUMER, FREE))
    begin = offer(PRODUCER) + call(CONSUMER, OBSERVE, (1, 2), (1, 4))
    for more in (24, 1), (33, pb((1, bytecode([(1, 1)], [8, (11, 1)])))), (21, pb((1, 100))):
        yield (begin + call(CONSUMER, ENABLE, config(more)) + write()
               + call(CONSUMER, FLUSH, (1, 9999)) + flushed + call(CONSUMER, READ)
               + call(CONSUMER, STATS) + ending)
    ftrace = (2, pb((1, pb((1, "linux.ftrace"), (100, pb((1, "a/b"), (19, 1)))))))
    system = (2, pb((1, pb((1, "linux.system_info")))))
    yield (call(CONSUMER, ENABLE, config(ftrace, ftrace, system))
           + ending + call(CONSUMER, ENABLE, config((8, 1), (29, "/a"))))
    for mode in 1, 2, 4:
        yield (begin + call(CONSUMER, ENABLE, config(triggers(mode))) + fire + write() + flushed
               + ending)
    yield (begin + call(CONSUMER, ENABLE, config(triggers(4))) + write()
           + call(OTHER_CONSUMER, CLONE, (4, "n"), (5, "t")) + flushed + call(OTHER_CONSUMER, READ))
    yield (begin + call(CONSUMER, ENABLE, config((12, 1))) + call(CONSUMER, START)
           + call(CONSUMER, DETACH, (1, "k")) + call(OTHER_CONSUMER, ATTACH, (1, "k"))
           + call(OTHER_CONSUMER, ENABLE, (2, 1)) + call(CONSUMER, QUERY)
           + call(CONSUMER, CAPABILITIES))
    yield (offer(OTHER_PRODUCER, "q") + call(CONSUMER, ENABLE, config())
           + call(CONSUMER, CHANGE, config(producer=(2, "q")))
           + call(OTHER_PRODUCER, REMOVE_WRITER, (1, 1))
           + call(OTHER_PRODUCER, UNREGISTER, (1, "a"))
           + call(OTHER_PRODUCER, SYNC)
           + pb((OTHER_PRODUCER, pb((2, b"\2\0\0\0\x10"), (6, 1)))))
