"""Headless Chromium on a local file, driven through its debugging pipe."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

_FLAGS = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--mute-audio"),
    *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
    "--remote-debugging-pipe",
]


class Browser:
    def __init__(self, process):
        self.process, self.session = process, {}
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", **target, flatten=True)
        self.send("Page.enable")

    def _until(self, wanted):
        while True:
            message = bytearray()
            while (byte := self.process.stdout.read(1)) != b"\0":
                assert byte, "Chromium has ended."
                message += byte
            if wanted(reply := json.loads(message)):
                return reply

    def _write(self, method, parameters):
        message = {"id": 1, "method": method, "params": parameters, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()

    def send(self, method, **parameters):
        self._write(method, parameters)
        return self._until(lambda reply: "id" in reply)["result"]

    def open(self, path, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        self.send("Page.navigate", url=path.as_uri())
        self._until(lambda reply: reply.get("method") == "Page.loadEventFired")

    def run(self, script):
        """The value of the body of an async function, which runs as if the user had clicked."""
        options = {"awaitPromise": True, "returnByValue": True, "userGesture": True}
        reply = self.send("Runtime.evaluate", expression=f"(async () => {{{script}}})()", **options)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")


@contextmanager
def chromium(profile):
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *_FLAGS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, f"--user-data-dir={profile}"], **pipes) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
