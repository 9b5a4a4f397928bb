import errno
import socket

import psutil
import pytest

from sordino.app.api.ports import bind, free_ports
from sordino.app.config.listen import Listen

ANY_PORTS = Listen(grpc_port=0, http_port=0, metrics_port=0)


@pytest.mark.parametrize("setting", ["grpc_port", "http_port", "metrics_port"])
def test_a_chosen_port_stays_taken_until_its_server_listens_however_late(setting):
    port = getattr(listen := free_ports(ANY_PORTS), setting)
    # A connection that was closed would hold the port for a minute only, and belong to no process.
    own = psutil.Process().net_connections("tcp")
    assert [each.status for each in own if each.laddr.port == port] == [psutil.CONN_ESTABLISHED]
    with socket.socket() as stranger, pytest.raises(OSError) as refusal:
        stranger.bind((listen.host, port))
    assert refusal.value.errno == errno.EADDRINUSE
    for processes in (1, 2):
        with bind(listen.model_copy(update={"processes": processes}), setting) as server:
            assert server.getsockname()[1] == port


def test_a_process_that_chooses_ports_again_and_again_does_not_run_out_of_files():
    def open_files_after(choices):
        for _ in range(choices):
            free_ports(ANY_PORTS)
        return psutil.Process().num_fds()

    assert open_files_after(10) >= open_files_after(30)
