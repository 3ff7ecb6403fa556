"""These tests check what a job asks of a card, and no value. `make test-cuda` runs them."""

import pytest
import torch

from tests.cuda import null_driver

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(autouse=True)
def _only_where_it_can_run(request):
    if request.node.get_closest_marker("null_driver") and not null_driver.is_active():
        pytest.skip("needs the null driver's counts, or would take hours on a card")


@pytest.fixture(autouse=True)
def _solving_without_its_check(monkeypatch):
    """The null driver answers yes to any question, and so to "did the solver fail?"."""
    if null_driver.is_active():
        monkeypatch.setattr(torch.linalg, "solve", lambda *given: torch.linalg.solve_ex(*given)[0])
