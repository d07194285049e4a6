"""The live page over the real server, with an ordinary key. Run by `make test-ndif`."""

import contextlib
import os
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit

import page_tour as tour
from live_page import command_serving
from tiny_models import WIDTH

import lexframe_remote as lfr

TEXT = "the city of ab"


class Line(socketserver.ThreadingTCPServer):
    """Passes bytes on to the server, until it is cut."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Passing)
        self.port, self.is_cut = urlsplit(os.environ["NDIF_HOST"]).port, False
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Passing(socketserver.BaseRequestHandler):
    def handle(self):
        onward = socket.create_connection(("127.0.0.1", self.server.port))
        other = {self.request: onward, onward: self.request}
        with onward, contextlib.suppress(OSError):
            while not self.server.is_cut:
                for ready in select.select(other, [], [], 0.05)[0]:
                    if not (data := ready.recv(1 << 16)):
                        return
                    other[ready].sendall(data)


def test_a_whole_tour_and_a_lost_connection(page, folder, monkeypatch):
    key, line = os.environ["NDIF_CPU_USER_KEY"], Line()
    assert os.environ["NDIF_API_KEY"] == key
    monkeypatch.setenv("NDIF_HOST", f"http://127.0.0.1:{line.server_address[1]}")
    local = lfr.LexFrame(folder, rank=WIDTH // 8, progress=False)
    with line, command_serving("--model", folder, "--remote") as (_, address):
        page.open(address)
        assert "on NDIF" in page.find("#about").text
        tour.read_and_follow(page, local, TEXT, "Paris")
        head = tour.inspect(page, local, TEXT)
        edits = tour.intervene(page, local, TEXT, head, "a town in", "Paris")
        tour.take_away(page, local, TEXT, tour.write_on(page, local, TEXT, edits, 2))
        assert "remote=True" in page.script() and key not in page.driver.page_source + page.script()

        tour.two_prompts(page, local, TEXT, "the city is xy")
        with page.sized(390, 800):
            tour.chat(page, local)
        page.pick("#examples", "A fact")
        page.find("button[aria-label='order 2']").click()
        line.is_cut = True
        page.settle()
        assert "127.0.0.1" in page.find("#grid-error").text and key not in page.driver.page_source
        line.is_cut = False
        page.press("Try again")
        text = page.find("#prompt").get_property("value")
        tour.assert_grid(page, local.read(text, order=2, positions="-24:"))
        line.shutdown()
    assert not page.crashes()
