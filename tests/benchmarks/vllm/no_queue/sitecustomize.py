"""On a replica's path, this makes it send each request to its server at once, and whole."""

from sordino.replicas.scheduler import server_queue

server_queue.ServerQueue._next_end = lambda _, seq, now: len(seq.tokens)
server_queue.ServerQueue._least_end = lambda _, seq: len(seq.tokens)
server_queue.ServerQueue._leaves_time_for_rows = lambda *_: True
server_queue._Room.fits = server_queue._Room.is_within_share = lambda *_: True
