"""A real JupyterLab with jupyter-server-proxy, on loopback, under a path such as a hub gives."""

import contextlib
import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import nbformat
from live_page import PATIENCE

BASE, TOKEN = "/user/me/", "of-jupyter"
OPTIONS = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
    f"--ServerApp.base_url={BASE}",
    f"--IdentityProvider.token={TOKEN}",
    "--ServerApp.allow_remote_access=True",
    "--LabApp.expose_app_in_browser=True",
    # Nothing is asked of the internet.
    "--LabApp.news_url=",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]


@contextlib.contextmanager
def running_lab(folder):
    """``hub`` and ``local`` are its site under another name, and under this machine's own."""
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(folder / name) for name in homes}
    line = [sys.executable, "-m", "jupyterlab", *OPTIONS, f"--ServerApp.root_dir={folder}"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(line, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            port = _port(folder)
            sites = {"hub": f"http://hub.test:{port}", "local": f"http://localhost:{port}"}
            yield SimpleNamespace(folder=folder, **sites)
        finally:
            process.terminate()


def _port(folder):
    for _ in range(20 * PATIENCE):
        for path in folder.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json"):
            with contextlib.suppress(ValueError):  # it is being written
                return json.loads(path.read_text())["port"]
        time.sleep(0.05)
    raise AssertionError((folder / "log").read_text())


def log_in(page, site):
    page.driver.get(f"{site}{BASE}api/status?token={TOKEN}")


def write_notebook(path, *cells):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    code = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(nbformat.v4.new_notebook(cells=code, metadata=kernel), path)


def open_notebook(page, site, name):
    log_in(page, site)
    page.driver.get(f"{site}{BASE}lab/workspaces/{name.removesuffix('.ipynb')}/tree/{name}")
    is_ready = "return window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus"
    page.until(lambda: page.driver.execute_script(is_ready) == "idle")


def command(page, name, waits=True):
    run = "const [name, waits, done] = arguments, run = jupyterapp.commands.execute(name);"
    page.driver.set_script_timeout(3 * PATIENCE)
    page.driver.execute_async_script(f"{run} waits ? run.then(() => done()) : done()", name, waits)


def run_cell(page, index, waits=True):
    page.driver.execute_script(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
    command(page, "notebook:run-cell", waits)


def close_notebook(page):
    command(page, "docmanager:save")
    command(page, "kernelmenu:shutdown")
    page.driver.get("about:blank")
