"""The `mm` command. Heavy imports wait until the arguments are known to be good."""

import io
import logging
import sys
import traceback
from collections.abc import Sequence

from mm.cli.arguments import parse
from mm.cli.opening import opening
from mm.common.errors import UserError, first_line, from_system
from mm.common.terminal import printable

log = logging.getLogger(__name__)


def _print_traceback(kind: object, error: BaseException, frames: object) -> None:
    """A library's error may quote a file's name or contents as they are."""
    sys.stderr.write(printable("".join(traceback.format_exception(error))))


def main(argv: Sequence[str] | None = None) -> int:
    sys.excepthook = _print_traceback
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe or a file has the system's code page, which may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        from mm.cli import commands, display

        with display.console(f"mm {arguments.command.rstrip('_')}") as progress:
            log.info("%s", opening(arguments))
            return getattr(commands, arguments.command)(arguments, progress) or 0
    except (UserError, OSError) as error:
        said = from_system(error) if isinstance(error, OSError) else error
        print(f"mm: error: {said}", file=sys.stderr)
        return 2
    except (RuntimeError, MemoryError) as error:
        from mm.device.base import is_out_of_memory
        from mm.distributed.world import lost_a_rank

        if lost_a_rank(error):  # a traceback here would bury the one error that matters
            print(
                "mm: Stopping, since another rank has. Look there for the cause.", file=sys.stderr
            )
            return 1
        if not is_out_of_memory(error):
            raise
        print(f"mm: error: Ran out of memory: {printable(first_line(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
