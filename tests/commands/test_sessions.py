"""A conversation over connections that break anywhere, and the dealing of ranks."""

import os
import random
import socket
import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from portal.client.session import Channel, Session, poll_once
from portal.client.steps.placement import distribute


def new_file():
    """Not every build of Python has memfd_create."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@settings(max_examples=30)
@given(st.integers(0, 10**9), st.integers(0, 400_000))
def test_every_byte_and_note_arrives_once_however_the_way_breaks(seed, size):
    dice, notes = random.Random(seed), []
    source, sink = new_file(), new_file()
    os.pwrite(source, data := dice.randbytes(size), 0)
    sender, receiver = Session(notes.append), Session(notes.append)
    sender.channels[1], receiver.channels[1] = Channel(source), Channel(None, sink)
    far_ends = []
    for number in range(20):
        sender.send_note(number=number)
    while receiver.channels[1].sink is not None:
        if not far_ends or dice.random() < 0.05:  # What was on its way is lost.
            pairs = [socket.socketpair() for _ in range(2)]
            sender.connect(pairs[0][0])
            receiver.connect(pairs[1][0])
            for end in far_ends:
                end.close()
            far_ends = [far for _, far in pairs]
        poll_once([*sender.watches(), *receiver.watches()], 0)
        for near, far in (far_ends, far_ends[::-1]):
            try:
                far.sendall(near.recv(dice.randrange(1, 30_000), socket.MSG_DONTWAIT))
            except BlockingIOError:
                continue
    assert (os.pread(sink, size + 1, 0), notes) == (data, [{"number": n} for n in range(20)])
    for descriptor in (source, sink):
        os.close(descriptor)
    for connection in (sender.connection, receiver.connection, *far_ends):
        connection.close()


@given(st.integers(1, 20), st.lists(st.integers(0, 6), min_size=1, max_size=6), st.integers(1, 6))
def test_ranks_are_dealt_whenever_they_fit_and_never_past_the_free_cores(
    ranks, free_cores, max_nodes
):
    dealt = distribute(ranks, free_cores, 1, max_nodes)
    assert bool(dealt) == (sum(sorted(free_cores)[-max_nodes:]) >= ranks)
    if dealt:
        assert sum(dealt) == ranks and sum(map(bool, dealt)) <= max_nodes
        assert all(count <= space for count, space in zip(dealt, free_cores, strict=True))
