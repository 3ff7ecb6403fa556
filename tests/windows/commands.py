"""Runs several `mm` commands in one process, since each start under Wine is slow.

    python -m tests.windows.commands COMMANDS.json [--hide-posix]

A command is a list of words. After each, a line holds `END` and its exit status. The word
`SIGNAL@TEXT` raises that signal when the job logs the text. The captioner's answers are made up.
"""

import builtins
import json
import logging
import os
import pkgutil
import signal
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

END = "-- status"
# What Python's manual marks as absent on Windows, of what a program like ours might use.
POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
_NAMES = {
    "os": "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_SYNC WNOHANG chown fchmod fdatasync fork "
    "geteuid getgid getloadavg getpgid getuid killpg lockf mkfifo nice posix_fadvise "
    "posix_fallocate pread preadv pwrite readv register_at_fork sched_getaffinity "
    "sched_setaffinity sendfile setsid statvfs sync sysconf uname wait",
    "signal": "SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGUSR1 SIGUSR2 "
    "SIGXCPU alarm pause pthread_kill pthread_sigmask setitimer",
    "mmap": "MADV_DONTNEED MADV_WILLNEED MAP_PRIVATE MAP_SHARED PROT_READ",
}
POSIX_NAMES = {module: set(names.split()) for module, names in _NAMES.items()}


def hide_posix():
    """From mm alone, since the libraries know which system this is. Links are refused too."""
    real_import = builtins.__import__

    def restricted(name, scope=None, *rest, **named):
        is_ours = (scope or {}).get("__name__", "").partition(".")[0] == "mm"
        if is_ours and name in POSIX_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        module = real_import(name, scope, *rest, **named)
        if not (is_ours and name in POSIX_NAMES):
            return module
        kept = vars(module).keys() - POSIX_NAMES[name]
        return SimpleNamespace(**{key: getattr(module, key) for key in kept})

    def refuse_link(*_, **__):
        raise OSError("A required privilege is not held by the client")

    builtins.__import__ = restricted
    os.symlink = refuse_link
    for module in pkgutil.walk_packages(import_module("mm").__path__, "mm."):
        if module.name not in ("mm.__main__", "mm.parallel.megatron"):
            import_module(module.name)


class Keyboard(logging.Handler):
    def __init__(self, presses):
        super().__init__()
        self.presses = [press.split("@") for press in presses]

    def emit(self, record):
        for name, text in self.presses:
            if text in record.getMessage():
                signal.raise_signal(getattr(signal, name))


def perform(words):
    from mm.cli import main

    presses = [word for word in words if word.startswith("SIG")]
    logging.getLogger("mm").addHandler(keyboard := Keyboard(presses))
    try:
        return main([word for word in words if word not in presses])
    except SystemExit as stop:
        return stop.code
    finally:
        logging.getLogger("mm").removeHandler(keyboard)


if __name__ == "__main__":
    if "--hide-posix" in sys.argv:
        hide_posix()
    from mm.prepare.captioner import Captioner

    Captioner.check = lambda self: None
    Captioner._describe = lambda self, frames: f"un café à 東京, {frames[0].width} wide"
    for command in json.loads(Path(sys.argv[1]).read_bytes()):
        print(f"\n{END} {perform(command)}", flush=True)
