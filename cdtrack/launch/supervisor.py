"""Workers as child processes: started together, stopped together, and replaced when they are killed."""

import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

# -P: a folder called cdtrack in the working directory must not stand in for the package.
_WORK = (sys.executable, "-P", "-m", "cdtrack", "work")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A cell that kills its worker does so five times before it has failed.
_MOST_DEATHS = 10
_STEADY_SECONDS = 600


class Supervisor:
    def __init__(self, workers: Mapping[str, Sequence[str]], deaf_to: Sequence[int] = ()) -> None:
        """Each worker's label for the log with its arguments to `cdtrack work`, and signals that must not reach it."""
        self._workers, self._deaf_to = workers, deaf_to
        self._processes: dict[str, subprocess.Popen[str]] = {}
        self._stopping = threading.Event()
        self.signal: int | None = None

    def run(self) -> int:
        """Returns when all have ended, with the worst exit status."""
        before = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        try:
            with ThreadPoolExecutor(len(self._workers)) as pool:
                statuses = list(pool.map(self._keep, self._workers))
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        return 128 + self.signal if self.signal else max(statuses)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """They run for the length of the block, and signals are left to the caller."""
        with ThreadPoolExecutor(max(1, len(self._workers))) as pool:
            for label in self._workers:
                pool.submit(self._keep, label)
            try:
                yield
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        """Each worker keeps what it has finished, and hands back the rest."""
        self._stopping.set()
        for process in list(self._processes.values()):
            process.terminate()

    def wait(self, seconds: float) -> None:
        for process in list(self._processes.values()):
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)

    def _on_signal(self, number: int, _frame: object) -> None:
        if not self.signal:
            self.signal = number
            self.stop()

    def _keep(self, label: str) -> int:
        # A child inherits the mask of the thread that starts it.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._deaf_to)
        deaths = 0
        while True:
            started = time.monotonic()
            status = self._run_once(label)
            if status >= 0 or -status in STOP_SIGNALS or self._stopping.is_set():
                break
            deaths = 1 if time.monotonic() - started > _STEADY_SECONDS else deaths + 1
            again = deaths < _MOST_DEATHS
            outlook = "Starting another." if again else f"Giving up after {deaths} deaths in a row."
            _say(label, f"The worker died: {signal.strsignal(-status)}. {outlook}\n")
            if not again or self._stopping.wait(deaths):
                break
        return status if status >= 0 else 128 - status

    def _run_once(self, label: str) -> int:
        with subprocess.Popen(
            [*_WORK, *self._workers[label]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            self._processes[label] = process
            if self._stopping.is_set():
                process.terminate()
            for line in process.stdout or ():
                _say(label, line)
        return process.returncode


def _say(label: str, line: str) -> None:
    # If nobody reads the log any more, the work goes on.
    with suppress(OSError):
        print(f"[{label}] {line}", end="", file=sys.stderr, flush=True)
