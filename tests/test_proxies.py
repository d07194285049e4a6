"""The page behind a proxy, and in a frame. Every site here is the test's own, on loopback."""

import contextlib
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx
import page_tour as tour
import pytest
from jupyter_lab import BASE, log_in
from live_page import command_serving, serving, slowed

import lexframe_remote as lfr

TEXT = "the city of ab"
PUBLIC = "https://Hub.example.org:443/user/me@x/proxy/{port}"
HUB = "https://hub.example.org"


@contextlib.contextmanager
def site(answer):
    """``answer(request)`` gives a status, headers and a body. Yields the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def rewriting_host(target):
    """It keeps Origin, as RunPod's does, and takes Authorization for itself."""

    def answer(request):
        dropped = ("host", "authorization")
        headers = {
            name: value for name, value in request.headers.items() if name.lower() not in dropped
        }
        body = request.rfile.read(int(request.headers.get("content-length", 0)))
        url = f"http://127.0.0.1:{target['port']}{request.path}"
        got = httpx.request(request.command, url, headers=headers, content=body, timeout=60)
        return got.status_code, got.headers, got.content

    return answer


def framing(url):
    return lambda _: (
        200,
        {"content-type": "text/html"},
        f'<iframe src="{url}" width=900 height=600></iframe>'.encode(),
    )


def shows_in_a_frame(page, address):
    page.driver.get(address)
    with page.inside(page.find("iframe")):
        if is_loaded := page.texts("h1") == ["LexFrame"]:
            page.settle()
            assert page.cells()
        return is_loaded


def test_only_the_public_address_is_added(frame):
    with serving(frame, public_urls=[PUBLIC]) as server:
        path = f"/user/me@x/proxy/{server.port}"
        assert server.address == f"{HUB}{path}/?token=secret"
        public = {"Host": "hub.example.org", "Origin": HUB}
        for headers, status in [
            (public, 200),
            ({"Origin": HUB}, 200),
            ({}, 200),
            (public | {"Authorization": "", "LexFrame-Token": "secret"}, 200),
            (public | {"Authorization": ""}, 401),
            (public | {"LexFrame-Token": "other"}, 401),
            (public | {"Host": "other.example.org"}, 403),
            (public | {"Host": "other.example.org", "X-Forwarded-Host": "hub.example.org"}, 403),
            (public | {"Origin": "http://hub.example.org"}, 403),
            ({"Host": "hub.example.org:1", "Origin": "https://hub.example.org:1"}, 403),
            (public | {"Origin": "https://hub.example.org.other.org"}, 403),
            (public | {"Origin": "null"}, 403),
        ]:
            for prefix in ("", path):
                assert (
                    server.client.get(f"{prefix}/api/status", headers=headers).status_code == status
                )
        for query, ancestors in (
            ("?token=secret", HUB),
            ("?token=other", "'none'"),
            ("", "'none'"),
        ):
            policy = server.client.get(f"/{query}").headers["content-security-policy"]
            assert policy.endswith(f"frame-ancestors {ancestors}")


def test_without_it_no_site_may_frame_and_a_refusal_names_the_option(frame):
    with serving(frame) as server:
        assert (
            server.client.get("/?token=secret")
            .headers["content-security-policy"]
            .endswith("'none'")
        )
        refused = server.client.get("/", headers={"Host": "<b>hub", "Accept": "text/html"})
        assert refused.status_code == 403 and "--public-url" in refused.text
        assert "&lt;b&gt;hub" in refused.text and "secret" not in refused.text
        assert (
            "--public-url"
            in server.client.get("/api/model", headers={"Origin": HUB}).json()["error"]
        )


@pytest.mark.parametrize(
    "option, value",
    [
        *(
            ("--public-url", each)
            for each in ("hub.example.org", "https://", "ftp://a", "http://a:x/")
        ),
        *(
            ("--public-url", each)
            for each in ("https://a/?token=1", "https://me@a/", "http://a;b *")
        ),
        *(
            ("--framed-by", each)
            for each in ("*", "https:", "https://a/b", "https://a; script-src *")
        ),
    ],
)
def test_a_bad_address_is_refused_before_the_model_loads(lexframe, frame, option, value):
    assert "Give" in lexframe("serve --port 0 -m nowhere/nothing", option, value, status=2).output
    with pytest.raises(lfr.InputError, match=re.escape(value)):
        frame.serve(**{option[2:].replace("-", "_"): value})


def test_a_proxy_that_rewrites_the_host(page, olmo):
    target = {}
    with site(rewriting_host(target)) as port:
        public = f"http://pod.test:{port}/"
        with serving(olmo) as server:
            target["port"] = server.port
            page.driver.get(f"{public}?token=secret")
            page.until(lambda: "--public-url" in page.find("#unloaded").text)
        with serving(olmo, public_urls=[public]) as server:
            target["port"] = server.port
            page.open(server.address)
            page.type("#prompt", TEXT)
            tour.assert_grid(page, olmo.read(TEXT, order=0, positions="all"))


def test_through_jupyter_server_proxy(page, lab, olmo, folder):
    log_in(page, lab.hub)
    with serving(olmo) as server:
        page.driver.get(f"{lab.hub}{BASE}proxy/{server.port}/?token=secret")
        assert "--public-url" in page.find("body").text and "hub.test" in page.find("body").text

    with command_serving("--model", folder, "--public-url", f"{lab.hub}{BASE}proxy/{{port}}/") as (
        _,
        address,
    ):
        page.open(address)
        tour.read_and_follow(page, olmo, TEXT, "Paris")
        head = tour.inspect(page, olmo, TEXT)
        edits = tour.intervene(page, olmo, TEXT, head, "a town in", "Paris")
        tour.take_away(page, olmo, TEXT, tour.write_on(page, olmo, TEXT, edits, 2))
        assert all(url.startswith(address.partition("?")[0]) for url in page.requested())
        page.driver.get("about:blank")


@pytest.mark.parametrize("proxy", ["proxy", "proxy/absolute"])
def test_stop_gets_past_a_proxy_that_keeps_its_connection(page, lab, olmo, proxy):
    log_in(page, lab.hub)
    with serving(olmo, public_urls=[f"{lab.hub}{BASE}{proxy}/{{port}}/"]) as server:
        page.open(server.address)
        with slowed(server, lambda _, sent: sent.get("method") == "order2") as slow:
            page.find("button[aria-label='order 2']").click()
            page.until(page.find("#stop").is_displayed)
            page.click("#stop")
            assert slow.stopped.wait(30)


def test_another_site_gets_nothing_even_with_the_token(page, lab, olmo):
    log_in(page, lab.hub)
    public, allowed = f"{lab.hub}{BASE}proxy/{{port}}/", "http://notebook.test:*"
    with serving(olmo, public_urls=[public], framed_by=[allowed]) as server:
        direct, calls = f"http://127.0.0.1:{server.port}/", []
        server.session.call = lambda *given, call=server.session.call: (
            calls.append(given) or call(*given)
        )
        for url in (server.address, f"{direct}?token=secret"):
            with site(framing(url)) as port:
                assert not shows_in_a_frame(page, f"http://other.test:{port}/")
                ask = """const [url, done] = arguments;
                    const asked = {method: "POST", credentials: "include", body: '{"prompt": "a"}'};
                    Promise.allSettled([
                        fetch(url, {...asked, headers: {"LexFrame-Token": "secret"}}),
                        fetch(url, {...asked, mode: "no-cors"}).then((each) => each.json()),
                    ]).then((all) => done(all.map((each) => each.status)))"""
                api = f"{url.partition('?')[0]}api/read?token=secret"
                assert page.driver.execute_async_script(ask, api) == ["rejected"] * 2
        assert not calls
        with site(framing(f"{direct}?token=secret")) as port:
            assert shows_in_a_frame(page, f"http://notebook.test:{port}/")
        with site(framing(direct)) as port:
            assert not shows_in_a_frame(page, f"http://notebook.test:{port}/")
