"""Why a kernel from another package cannot be used, as a clause for a message."""

from mm.common.errors import first_line

NOT_INSTALLED = "it is not installed"


def failure(error: Exception, module: str) -> str:
    """For an error from importing or running that module. It may be its dependency that is gone."""
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        return NOT_INSTALLED
    return f"it fails with {type(error).__name__}: {first_line(error)}"
