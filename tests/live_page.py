"""A server in a thread or a process of its own, and its page in headless Chromium."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from threading import Event, Thread
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

from lexframe_remote.context import current
from lexframe_remote.errors import Stopped
from lexframe_remote.server import hosting
from lexframe_remote.server.addresses import address_of, listen

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1280,940"),
    # Names that end in .test stand for other sites, and lead to this machine. No others resolve.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE localhost, "
    "EXCLUDE 127.0.0.1",
]
PATIENCE = 60


@contextlib.contextmanager
def serving(frame, opening=None, port=0, token="secret", **addresses):
    started, listener = Event(), listen("127.0.0.1", port)
    with listener, mock.patch.object(hosting, "new_token", lambda: token):
        root, port = address_of(listener), listener.getsockname()[1]
        server = hosting.PageServer(frame, listener, "127.0.0.1", opening=opening, **addresses)
        server.on_start = started.set
        thread = Thread(target=server.run_until_stopped)
        thread.start()
        try:
            assert started.wait(PATIENCE)
            headers = {"Authorization": f"Bearer {token}"}
            with httpx.Client(base_url=root, headers=headers, timeout=PATIENCE) as client:
                session = server.session
                yield SimpleNamespace(
                    address=server.url,
                    port=port,
                    client=client,
                    session=session,
                    worker=server.worker,
                )
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def command_serving(*arguments):
    """Yields the process, and the first line that it prints."""
    line = [sys.executable, "-m", "lexframe_remote_cli", "serve", "--port", "0", "--no-open"]
    # Tests that run in the background ignore Ctrl-C, and a child would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    own = subprocess.Popen([*line, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, before)
    with own:
        try:
            yield own, own.stdout.readline().strip()
        finally:
            own.terminate()


@contextlib.contextmanager
def browsing(folder):
    if not shutil.which("chromedriver"):
        missing = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
        missing("install chromium-driver")
    options = webdriver.ChromeOptions()
    unboxed = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in [*FLAGS, f"--user-data-dir={folder / 'profile'}", *unboxed]:
        options.add_argument(flag)
    several = {"profile.default_content_setting_values.automatic_downloads": 1}
    options.add_experimental_option("prefs", {"download.default_directory": str(folder), **several})
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Page(driver, folder)


class Page:
    """What a person does. Each step waits until the page has all its answers."""

    def __init__(self, driver, folder):
        self.driver, self.folder = driver, folder

    def open(self, address):
        self.driver.get("about:blank")
        self.driver.get_log("performance"), self.driver.get_log("browser")
        self.driver.get(address)
        self.settle()

    def until(self, holds):
        return WebDriverWait(self.driver, PATIENCE, 0.02).until(lambda _: holds())

    def settle(self):
        script = (
            "return !document.getElementById('unloaded') && document.body.dataset.busy != 'true'"
        )
        self.until(lambda: self.driver.execute_script(script))

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def numbers(self, selector):
        return list(map(float, self.texts(selector)))

    def cell(self, layer, column, grid="grid"):
        found = self.find(f"#{grid} [data-row='{layer}'][data-column='{column}']")
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", found)
        return found

    def cells(self, grid="grid"):
        """By layer, from the lowest, and by column."""
        script = """return [...document.querySelectorAll(arguments[0])].reverse()
            .map(row => [...row.querySelectorAll("td")].map(cell => cell.firstChild.textContent))"""
        return self.driver.execute_script(script, f"#{grid} tbody tr")

    def click(self, what):
        """An element, or a selector, which is looked up again if the page has just been drawn."""
        if isinstance(what, str):
            redrawn = [StaleElementReferenceException]
            wait = WebDriverWait(self.driver, PATIENCE, 0.02, redrawn)
            wait.until(lambda _: self.find(what).click() or True)
        else:
            what.click()
        self.settle()

    def press(self, label):
        self.click(f"button[aria-label={json.dumps(label, ensure_ascii=False)}]")

    def type(self, selector, text):
        self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, text or Keys.DELETE, Keys.ENTER)
        self.settle()

    def keys(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()
        self.settle()

    def drag(self, source, onto):
        ActionChains(self.driver).drag_and_drop(source, onto).perform()
        self.settle()

    def pick(self, selector, text):
        """In a select, or in a menu."""
        if self.find(selector).tag_name == "select":
            Select(self.find(selector)).select_by_visible_text(text)
        else:
            self.find(f"{selector} summary").click()
            self.find(f"{selector} [aria-label={json.dumps(text)}]").click()
        self.settle()

    def set(self, selector, text):
        """A setting, which counts once it is left."""
        self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, text or Keys.DELETE, Keys.TAB)
        self.settle()

    def downloaded(self, name):
        """The file is moved away, so that the next one can have its name."""
        path = self.folder / name
        self.until(lambda: path.exists() and path.stat().st_size)
        return path.replace(self.folder / f"kept.{name}")

    def style(self, element, name):
        script = "return getComputedStyle(arguments[0]).getPropertyValue(arguments[1])"
        return self.driver.execute_script(script, element, name)

    @contextlib.contextmanager
    def inside(self, frame):
        self.driver.switch_to.frame(frame)
        try:
            yield
        finally:
            self.driver.switch_to.default_content()

    def focused(self):
        return self.driver.switch_to.active_element

    @contextlib.contextmanager
    def sized(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        try:
            yield
        finally:
            self.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    def script(self):
        self.click("#copy")
        self.until(self.find("#script").is_displayed)
        text = self.find("#script").get_property("value")
        self.click("#script-dialog button")
        return text

    def requested(self):
        events = [
            json.loads(each["message"])["message"] for each in self.driver.get_log("performance")
        ]
        sent = (each for each in events if each["method"] == "Network.requestWillBeSent")
        urls = {each["params"]["request"]["url"] for each in sent}
        return {url for url in urls if not url.startswith(("data:", "chrome", "blob:"))}

    def crashes(self):
        """What the browser's console holds, apart from refused requests."""
        return [each for each in self.driver.get_log("browser") if each["source"] != "network"]


@contextlib.contextmanager
def slowed(server, is_slow):
    """Calls for which ``is_slow(operation, sent)`` holds hold the frame, until they are stopped."""
    call, events = server.session.call, SimpleNamespace(begun=Event(), stopped=Event())

    def slow(operation, sent):
        while is_slow(operation, sent) and server.session.call is slow:
            events.begun.set()
            current().report("In NDIF's queue", 0.25)
            try:
                current().check()
            except Stopped:
                events.stopped.set()
                raise
            time.sleep(0.01)
        return call(operation, sent)

    with mock.patch.object(server.session, "call", slow):
        yield events
