"""Opens the data set at the given path, and prints the time and the memory that this took."""

import json
import re
import sys
import time
from pathlib import Path

from daod.data import open_dataset


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


before, started = megabytes("VmRSS"), time.perf_counter()
images = len(open_dataset(sys.argv[1]))
print(
    json.dumps({"images": images, "seconds": time.perf_counter() - started, "megabytes": megabytes("VmHWM") - before})
)
