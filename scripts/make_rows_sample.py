"""Store interrupted runs of version 0.1 that pruned channels, for tests/release/test_rows.py.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python scripts/make_rows_sample.py SAMPLE.tar.xz
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from make_release_sample import IMAGES, QUICK, finished, interrupt, without_owner, write_data

RESNET = f"{IMAGES} model=resnet20 model.depth=8 model.width=0.25 masks.exclude=[last]"
RUNS = {
    "slimming": f"{RESNET} method=slimming method.at=9",
    "lottery": f"+exp=lottery {RESNET} method.pattern=channel lottery.rounds=2 "
    "lottery.controls=[shuffle] lottery.control_rounds=[2]",
    # Its norms come after the sums, and so follow only some of the layers.
    "wide": f"{IMAGES} model=wrn_22_2 model.depth=10 model.width=0.125 masks.exclude=[last] "
    "method=gmp method.pattern=channel method.sparsity=0.5",
}


def main() -> None:
    archive, runs = Path(sys.argv[1]).absolute(), {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = cache
        write_data()
        for name, line in RUNS.items():
            words = f"{line} {QUICK}".split()
            runs[name] = entry = finished(words)
            assert entry is not None, name
            shutil.rmtree(str(entry["folder"]))
            interrupt(words, 2 if name == "lottery" else 1)
        Path("index.json").write_text(json.dumps(runs))
        with tarfile.open(archive, "w:xz") as packed:
            for path in ("images", "results", "index.json"):
                packed.add(path, filter=without_owner)


if __name__ == "__main__":
    main()
