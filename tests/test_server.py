"""The server behind the live page, as a program would use it."""

import gc
import json
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from conftest import calibrated
from live_page import command_serving, serving
from numpy.testing import assert_allclose

import lexframe_remote as lfr
from lexframe_remote.context import current
from lexframe_remote.server import forms
from lexframe_remote.server.arguments import KINDS, OPERATIONS
from lexframe_remote.server.guard import Guard
from lexframe_remote.server.worker import MOST_QUESTIONS

READ = {"prompt": "It is", "method": "logit"}
ABLATE = {"kind": "Ablate", "layer": "1.mlp"}
CALLS = {
    "read": {},
    "compare": {"methods": ["logit", "order2"]},
    "score": {"answer": "no"},
    "attribute": {"heads": True},
    "patch": {"source": "At is"},
    "ledger": {},
    "sweep": {"variants": {"none": []}},
    "paths": {"source": "At is", "to": "output"},
    "attention": {},
    "readout": {"tokens": [5]},
    "basis": {"tokens": [5], "layers": 2},
    "steer": {"layer": 2},
    "generate": {"max_new_tokens": 2},
}


@pytest.fixture(scope="module")
def server():
    with serving(calibrated("llama")[0]) as server:
        yield server


def post(server, operation, body, status=200, **more):
    response = server.client.post(f"/api/{operation}", content=json.dumps(body), **more)
    assert response.status_code == status, response.text
    return response.json()


def assert_close(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    else:
        assert found == (pytest.approx(expected, abs=1e-4) if type(expected) is float else expected)


@pytest.mark.parametrize("operation", CALLS)
def test_a_call_gives_its_results_json(server, frame, operation):
    expected = getattr(frame, operation)("It is", **CALLS[operation]).to_json()
    assert_close(post(server, operation, {"prompt": "It is", **CALLS[operation]}), expected)


def test_objects_by_their_kind(server, frame):
    steer = {"prompt": "It is", "layer": 2, "direction": "fisher"}
    sent = {
        "prompt": {"kind": "Continued", "prompt": "It is", "ids": [7]},
        "track": [{"kind": "Contrast", "token": 5, "against": {"kind": "Answer", "text": "a"}}],
        "edits": [{**ABLATE, "position": {"kind": "At", "text": "It"}}, {"kind": "Steer", **steer}],
    }
    expected = frame.read(
        [*frame.tokenize("It is").ids, 7],
        track=[lfr.Contrast(5, lfr.Answer("a"))],
        edits=[lfr.Ablate("1.mlp", position=lfr.At("It")), frame.steer(**steer).edit],
    )
    assert_close(post(server, "read", sent), expected.to_json())


@pytest.mark.parametrize(
    "operation, body, status, message",
    [
        ("read", {}, 400, "lacks its 'prompt'"),
        ("read", [], 400, "no object"),
        ("read", {**READ, "model": "gpt2"}, 400, "no option 'model'"),
        ("read", {**READ, "layers": 99}, 400, "99"),
        ("read", {**READ, "top_k": float("nan")}, 400, "not JSON"),
        ("read", {"prompt": "\ud800"}, 400, "Unicode"),
        ("read", {"prompt": "a" * 2_000_000}, 413, "1,000,000 bytes"),
        ("read", {"prompt": json.loads("[" * 99 + "]" * 99)}, 400, "nested"),
        ("read", {**READ, "edits": ["os.system"]}, 400, "no edit"),
        ("read", {**READ, "edits": [{"kind": "LexFrame"}]}, 400, "Ablate"),
        ("read", {"prompt": {"kind": "Prompt", "text": "a"}}, 400, "kind"),
        ("read?as=pickle", READ, 400, "csv"),
        ("ledger?as=html", {"prompt": "a"}, 400, "no offline page"),
        ("grid", {"after": 3}, 400, "A grid is of"),
        ("search", {"text": "a" * 999}, 400, "200 characters"),
        ("tokenize", {"prompt": ABLATE}, 400, "no text"),
        ("use_calibration", {"calibration": "file"}, 404, "Unknown operation"),
        ("python", {"calls": 3}, 400, "A script is of"),
    ],
)
def test_bad_input(server, operation, body, status, message):
    assert message in post(server, operation, body, status)["error"]


def test_no_value_of_any_option_crashes(server):
    odd = [None, True, -1.5, 10**30, "", "x", [], [None], [[1]], {}, {"a": 1}, ["x"], ABLATE]
    usual = {"layer": 1, "text": "It", "sources": 0, "std": 1, "heads": [], "token": 5}
    usual |= {"against": 6, "tokens": [5], "prompt": "It", "ids": [], "source": "At"}
    usual |= dict.fromkeys(
        ["vector", "vectors", "first", "second"], [1] * server.session.frame.width
    )
    bodies = [
        (name, {"prompt": "It is", **CALLS[name], option: value})
        for name in CALLS
        for option in OPERATIONS[name].parameters
        for value in odd
    ]
    others = {
        "circuit": {"prompts": ["It is"], "source": "At is", "method": "gradient"},
        "search": {"text": "a"},
        "tokenize": {"prompt": "It"},
    }
    for name, body in others.items():
        options = OPERATIONS[name].parameters
        bodies += [(name, {**body, option: value}) for option in options for value in odd]
    bodies += [
        ("grid", {"after": [READ], option: value})
        for option in ("after", "before", "view")
        for value in odd
    ]
    usual["steering"] = {"prompt": "It is", "layer": 2}
    for kind, signature in KINDS.items():
        fields = {name: usual[name] for name in signature.parameters if name in usual}
        where = {"At": "positions", "Continued": "prompt"}.get(kind, "edits")
        where = "track" if kind in ("Contrast", "Answer", "Word", "AnyOf") else where
        for name in signature.parameters:
            made = ({"kind": kind, **fields, name: value} for value in odd)
            bodies += [("read", {**READ, where: each}) for each in made]
    answers = [(each, server.client.post(f"/api/{each[0]}", json=each[1])) for each in bodies]
    assert not [(each, answer.text) for each, answer in answers if answer.status_code >= 500]


def test_no_request_can_name_a_file():
    """A new option that takes a path must not become reachable unseen."""
    for signature in [*OPERATIONS.values(), *KINDS.values()]:
        assert not re.search(r"Path|Texts", str(signature))


def test_only_its_own_page_with_the_token(server):
    for headers, status in [
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer secre"}, 401),
        ({"Authorization": b"Bearer \xe9"}, 401),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "[::"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        assert post(server, "read", READ, status, headers=headers)["error"]
        assert server.client.get("/api/model", headers=headers).status_code == status
    post(server, "read", READ, headers={"Host": "localhost:1", "Origin": "http://localhost:1"})
    page = server.client.get("/", headers={"Authorization": ""})
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assert "secret" not in page.text
    for path in ("/static/..%2Fpage.py", "/static/types.d.ts", "/docs", "/openapi.json"):
        assert server.client.get(path).status_code == 404
    everywhere = Guard("", "0.0.0.0")
    assert everywhere._is_own("192.0.2.1:80") and not everywhere._is_own("site.example")


def test_a_body_without_a_length_and_a_large_result_are_refused(server, monkeypatch):
    assert server.client.post("/api/read", content=iter([b" " * 600_000] * 2)).status_code == 413
    monkeypatch.setattr(forms, "MOST_NUMBERS", 10)
    assert "fewer layers" in post(server, "compare", {"prompt": "It"}, 400)["error"]
    assert "fewer layers" in post(server, "grid", {"after": [READ]}, 400)["error"]


def test_warnings_come_with_the_answer(server):
    response = server.client.post("/api/read", json={"prompt": "It "})
    assert "ends in a space" in json.loads(response.headers["lexframe-warnings"])[0]


@pytest.mark.parametrize("goal", [{"changes": [[5, 500]]}, {"margin": 500}])
def test_a_steering_that_misses_warns_each_time(server, goal):
    steer = {"prompt": "It is", "layer": 2, **goal}
    as_an_edit = {**READ, "edits": [{"kind": "Steer", **steer}]}
    calls = [("read", as_an_edit)] * 2 + [("steer", steer)] * 2 * ("changes" in goal)
    for operation, body in calls:
        response = server.client.post(f"/api/{operation}", json=body)
        (warning,) = json.loads(response.headers["lexframe-warnings"])
        assert "reaches further" in warning


def test_a_script_keeps_its_own_names(server):
    calls = [{"name": "frame", "operation": "read", "arguments": READ}]
    script = post(server, "python", {"calls": calls, "layer": 0, "position": 2})["script"]
    names = {"frame": server.session.frame}
    exec(script, names)
    assert names["frame"] is server.session.frame and names["frame_2"].prompt.text == "It is"


def test_a_search_of_the_vocabulary(server, frame):
    def search(text):
        found = post(server, "search", {"text": text, "prompt": "It is"})
        return {
            part: each and (each["id"] if "id" in each else [one["name"] for one in each])
            for part, each in found.items()
        }

    paris, newline = frame.tokenize(" Paris\n").ids
    assert (
        search("␣Paris")["exact"]
        == search(" Paris")["exact"]
        == search(f"#{paris}")["exact"]
        == paris
    )
    assert search("Paris") == {
        "exact": None,
        "spaced": paris,
        "pieces": ["␣Paris"],
        "matches": ["␣Paris"],
    }
    assert (
        search("↵")["exact"] == newline and search("\\xe2")["exact"] == frame.tokenize("–").ids[0]
    )
    assert search("19")["pieces"] == ["␣", "1", "9"] and search("ON")["matches"] == ["␣London"]


def test_twenty_at_once_each_get_their_own_answer(server, frame):
    prompts = [f"It is {'a' * (n % 5)}{n}" for n in range(20)]
    with ThreadPoolExecutor(20) as pool:
        found = list(pool.map(lambda prompt: post(server, "read", {"prompt": prompt}), prompts))
    for each, reading in zip(found, frame.read_many(prompts), strict=True):
        assert_allclose(each["readings"]["order1"]["probs"], reading.probs, atol=1e-4)


def wait_for(server, questions):
    for _ in range(3000):
        if server.client.get("/api/status").json()["questions"] == questions:
            return
        time.sleep(0.01)
    pytest.fail(f"The queue never held {questions} questions.")


def test_a_full_queue_refuses_and_closed_connections_empty_it(server, monkeypatch):
    begun = []

    def endless(*_):
        begun.append(1)
        while not threading.Event().wait(0.01):
            current().check()

    request = (
        b"POST /api/read HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret\r\n"
        b"Content-Length: 2\r\n\r\n{}"
    )
    with monkeypatch.context() as patch:
        patch.setattr(server.session, "call", endless)
        tabs = []
        for count in range(MOST_QUESTIONS):
            tabs.append(socket.create_connection(("127.0.0.1", server.port)))
            tabs[-1].sendall(request)
            wait_for(server, count + 1)
        assert "limit" in post(server, "read", READ, 429)["error"]
        for tab in tabs[1:]:
            tab.close()
        wait_for(server, 1)
        tabs[0].close()
        wait_for(server, 0)
    assert begun == [1] and post(server, "read", READ)["readings"]


def test_it_holds_no_more_after_many_requests(server):
    def tensors_after(requests):
        for n in requests:
            post(server, "read", {"prompt": f"{n:03} is", "order": n % 12, "edits": [ABLATE]})
            post(server, "read", {"prompt": f"{n:03} is", "layers": 99}, 400)
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    assert tensors_after(range(24)) >= tensors_after(range(24, 72))


def test_a_name_cannot_put_code_in_a_script(server):
    call = {"name": "reading", "operation": "read", "arguments": READ}
    for bad in [
        {**call, "name": "import os; a"},
        {**call, "name": "class"},
        {**call, "operation": "read; a"},
        {**call, "arguments": {**READ, "a=print(1), b": 1}},
        {**call, "arguments": {**READ, "edits": [{**ABLATE, "a=print(1), b": 1}]}},
    ]:
        post(server, "python", {"calls": [bad], "layer": 0, "position": 0}, 400)


def test_the_command(folder, lexframe):
    with command_serving("--model", folder) as (process, address):
        port, token = re.fullmatch(r"http://127.0.0.1:(\d+)/\?token=([\w-]{32})", address).groups()
        headers = {"Authorization": f"Bearer {token}"}
        url = f"http://127.0.0.1:{port}/api"
        assert httpx.post(f"{url}/read", json=READ, headers=headers, timeout=120).json()["readings"]
        # In a process of its own, where no plugin of pytest has imported anyio before nnsight.
        assert httpx.post(f"{url}/read", json=READ).status_code == 401
        assert httpx.post(f"{url}/read", content="{", headers=headers).status_code == 400
        assert httpx.get(f"{url}/read", headers=headers).status_code == 405
        calls = {"calls": [], "layer": 0, "position": 0}
        script = httpx.post(f"{url}/python", json=calls, headers=headers).json()["script"]
        assert f"lfr.LexFrame(model={str(folder)!r})" in script.replace("\n    ", "").replace(
            ",\n", ""
        )
        assert "another --port" in lexframe(f"serve --port {port}", status=2).output
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
