"""A progress bar that appears only on a terminal, and only once the search has lasted a second."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.1


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yields the function that takes how many parts are done, and of how many."""
    if not sys.stderr.isatty():
        yield None
        return
    finished = threading.Event()
    latest: list[tuple[int, int | None]] = [(0, None)]

    def draw() -> None:
        if finished.wait(DELAY_SECONDS):
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

        columns = (description, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=None)
            while not finished.wait(_REFRESH_SECONDS):
                bar.update(task, completed=latest[0][0], total=latest[0][1])

    def report(done: int, total: int) -> None:
        latest[0] = (done, total)

    painter = threading.Thread(target=draw, daemon=True)
    painter.start()
    try:
        yield report
    finally:
        finished.set()
        painter.join()
