import time


def wait_until(condition, explain=str, seconds=180):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, f"Still waiting after {seconds} s. {explain()}"
        time.sleep(0.1)
