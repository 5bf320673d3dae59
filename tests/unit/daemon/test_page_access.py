"""Who can read incident pages."""

import base64
import socket
import stat
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from fr_agent import config
from fr_agent.daemon.watch import Watch
from fr_agent.errors import AgentError
from tests.support import free_port

TOKEN = "0123456789abcdef"


@pytest.fixture(autouse=True)
def _logs(caplog):
    caplog.set_level("INFO", "fr_agent.daemon.service")


def pages(tmp_path, address, **flags):
    flags |= {"state_dir": str(tmp_path), "agents": f"unix:{tmp_path}/none"}
    given = config.given({"metrics_address": "off", "page_address": address, **flags}, {})
    return Watch(config.Settings(**given))


def get(target, path="/", **headers):
    with closing(HTTPConnection("localhost", timeout=30)) as connection:
        connection.sock = socket.socket(
            socket.AF_UNIX if isinstance(target, str) else socket.AF_INET
        )
        connection.sock.connect(target)
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as reply:
            return reply.status, reply.getheader("WWW-Authenticate")


def test_an_open_port_is_announced(tmp_path, caplog):
    with pages(tmp_path, str(port := free_port())):
        assert get(("127.0.0.1", port)) == (200, None)
    assert "show backtraces to every user of this machine" in caplog.text


def test_a_token_guards_every_page(tmp_path, caplog):
    (tmp_path / "token").write_text(TOKEN + "\n")
    target = "127.0.0.1", free_port()
    with pages(tmp_path, str(target[1]), page_token_file=str(tmp_path / "token")):
        assert get(target) == get(target, "/incidents/x") == (401, 'Basic realm="fr-agent"')
        for token, status in (TOKEN, 200), (TOKEN[:-1], 401), ("", 401), ("é", 401):
            login = base64.b64encode(f"me:{token}".encode()).decode()
            assert get(target, Authorization=f"Basic {login}")[0] == status
            assert get(target, Authorization=f"Bearer {token}")[0] == status
    assert "backtraces" not in caplog.text


def test_a_unix_socket_is_for_the_group_and_replaces_only_a_dead_one(tmp_path, lab, caplog):
    path = lab.path / "pages.sock"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with pages(tmp_path, f"unix:{path}"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o660
        with pytest.raises(AgentError, match="already in use"), ExitStack() as stack:
            stack.enter_context(pages(tmp_path, f"unix:{path}"))
        assert get(str(path)) == (200, None)
    assert not path.exists()
    assert "backtraces" not in caplog.text
    path.write_text("mine")
    with pytest.raises(AgentError, match="already in use"), pages(tmp_path, f"unix:{path}"):
        pass
    assert path.read_text() == "mine"
