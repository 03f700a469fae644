"""Peak memory and time of sampling from a 100 MB source and from one ten times as large, in each format.

Run from the repository's root as `python -m benchmarks.sources [FORMAT...]`. It needs 1 GB of disk,
and exits 1 if the larger source takes a fifth more memory than the smaller.
"""

import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from cdtrack.study import spec
from cdtrack.study.text import passages

FORMATS = ("jsonl", "json", "csv", "parquet", "txt")
MEGABYTES = (100, 1000)
DOCUMENT = 5000


def documents(megabytes: int) -> Iterator[str]:
    """Each passage is distinct, as in real text: duplicates would leave the sampler less to hold."""
    generator = random.Random(0)
    words = " ".join(f"{generator.getrandbits(24):x}" for _ in range(1_000_000))
    for _ in range(megabytes * 10**6 // DOCUMENT):
        starts = (generator.randrange(len(words) - 500) for _ in range(DOCUMENT // 500))
        yield "".join(words[start : start + 500] for start in starts)


def write(path: Path, megabytes: int) -> None:
    texts = documents(megabytes)
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(path, pyarrow.schema({"text": pyarrow.string()})) as writer:
            while group := list(islice(texts, 10_000)):
                writer.write_table(pyarrow.table({"text": group}))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["text"])
            csv.writer(file).writerows([text] for text in texts)
        elif path.suffix == ".json":
            file.writelines(("," if n else "[") + json.dumps({"text": text}) for n, text in enumerate(texts))
            file.write("]")
        else:
            file.writelines(
                (text if path.suffix == ".txt" else json.dumps({"text": text})) + "\n" for text in texts
            )


def measure(path: Path) -> tuple[float, float]:
    """Megabytes of peak resident memory, and seconds of CPU, at the default sizes."""
    start = time.process_time()
    passages.sample(spec.Data(sources=[spec.Source(path=str(path), document="line")]), [0])
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6, time.process_time() - start


def main() -> int:
    flat = True
    # A process for each step, so that no peak is another's.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or FORMATS:
            path, peaks = Path(folder, f"source.{name}"), []
            for megabytes in MEGABYTES:
                fresh.submit(write, path, megabytes).result()
                peak, seconds = fresh.submit(measure, path).result()
                print(
                    f"{name:8} {megabytes:5} MB of text: {peak:4.0f} MB at peak, {seconds:5.1f} s", flush=True
                )
                peaks.append(peak)
                path.unlink()
            flat &= peaks[1] < 1.2 * peaks[0]
    return int(not flat)


if __name__ == "__main__":
    sys.exit(main())
