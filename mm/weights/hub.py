"""Turns the hub client's errors into messages that give the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from mm.common.errors import UserError, first_line

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class MissingFile(UserError):
    """The folder or repository is there, and has no such file."""


class OutOfReach(UserError):
    """The hub gave no answer, and its cache on this machine has none."""


@contextmanager
def explained(repo: str, file: str = "its files", downloading: bool = True) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base with its transport's
        raise _explain(error, repo, file, downloading) from None


def _explain(error: Exception, repo: str, file: str, downloading: bool) -> UserError:
    from huggingface_hub import errors

    # The client reports most failed requests as a file that its cache lacks.
    uncached = isinstance(error, errors.LocalEntryNotFoundError)
    cause = error.__cause__ if uncached else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError):
        return UserError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, and then "
            f"{_LOG_IN}."
        )
    if isinstance(cause, errors.RepositoryNotFoundError):
        return UserError(
            f"{repo} is not a folder, and the hub has no such repository, or a private one. "
            f"Check the name. If it is private, {_LOG_IN}."
        )
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return MissingFile(f"{repo} has no {file}.")
    if status == HTTPStatus.UNAUTHORIZED:
        return UserError(f"The hub did not accept your token for {repo}. To renew it, {_LOG_IN}.")
    if downloading and not uncached:  # the hub has answered, and the transfer or the disk failed
        return UserError(
            f"The download of {file} from {repo} failed: {first_line(error).rstrip('.')}. Check "
            "the connection and the free space in the hub's cache, and run the command again."
        )
    if status == HTTPStatus.FORBIDDEN:
        return OutOfReach(
            f"{repo} is not a folder, and the hub or a proxy denied access to {file}. Check the "
            "name, and that your token may read that repository."
        )
    why = f" ({first_line(cause)})" if cause else ""
    return OutOfReach(
        f"{repo} is not a folder, this machine's cache lacks {file}, and the hub is out of "
        f"reach{why}. Check the name, the connection and HF_HUB_OFFLINE."
    )
