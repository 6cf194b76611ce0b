"""The demo, as a newcomer runs it."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from tests.support import PATIENCE, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("dasks_defaults")]


@contextmanager
def demo(output, *arguments):
    command = ["dask-hpcmem", "demo", "--port", "0", "--output", output, *arguments]
    environment = {**os.environ, "DEMO_UNDER_TEST": str(output)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, words):
    text = ""
    while words not in text:
        line = process.stdout.readline()
        assert line, text + process.stderr.read()
        text += line
    return text


def dashboard_in(text):
    return re.search(r"(http://127\.0\.0\.1:\d+)/memnesia", text)[1]


def results_held(dashboard):
    with urlopen(f"{dashboard}/json/counts.json", timeout=PATIENCE) as reply:
        return json.load(reply)["memory"]


def leftovers(output):
    processes = psutil.process_iter(["environ", "cmdline"])
    mine = [p for p in processes if (p.info["environ"] or {}).get("DEMO_UNDER_TEST") == str(output)]
    keys = filter(Path.is_dir, output.glob(".dask-hpcmem-*"))
    return [*(process.info["cmdline"] for process in mine), *keys]


def assert_nothing_is_left(output):
    with suppress(AssertionError):  # the next line says what is left
        wait_until(lambda: not leftovers(output))
    assert leftovers(output) == []


def test_the_demo_loses_a_worker_names_the_line_and_finishes(page, tmp_path):
    with demo(tmp_path, "--keep-open") as process:
        text = read_until(process, "Looking for gusts")
        page.goto(f"{dashboard_in(text)}/memnesia")
        text += read_until(process, "until you press Ctrl-C")
        page.locator(".verdict", has_text="in find_gusts at analysis.py").wait_for()
        page.goto((tmp_path / "report.html").as_uri())
        page.locator("select").first.select_option("lammps-4")
        page.get_by_text("MPI_Init").first.wait_for()
        process.send_signal(signal.SIGINT)
        notices = process.communicate(timeout=PATIENCE)[1]

    assert "326,526 gusts" in text
    assert "was killed for memory" in notices
    assert "Traceback" not in notices
    last_screen = text[text.index("The answer") :]
    assert "windows = sliding_window_view(wind, WINDOW).copy()" in last_screen
    assert len(last_screen.splitlines()) <= 24
    assert_nothing_is_left(tmp_path)


def test_ctrl_c_in_mid_run_leaves_nothing(tmp_path):
    with demo(tmp_path) as process:
        dashboard = dashboard_in(read_until(process, "Looking for gusts"))
        wait_until(lambda: results_held(dashboard))
        os.killpg(process.pid, signal.SIGINT)
        stdout, stderr = process.communicate(timeout=PATIENCE)
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert "Stopped" in stdout
    assert_nothing_is_left(tmp_path)
