"""On a replica's path, this makes it send each request to its server at once, and whole."""

from sordino.replicas.scheduler import server_queue

server_queue.ServerQueue._next_end = lambda _, seq, now: len(seq.tokens)
server_queue.ServerQueue._least_end = lambda _, seq: len(seq.tokens)
server_queue.ServerQueue._leaves_time_for_rows = lambda *_: True
server_queue.ServerRoom.fits = lambda *_: True
server_queue.ServerRoom.leaves_room_for_newcomers = lambda *_: True
server_queue.ServerQueue._preempt = lambda *_: None
