"""Run each manual page's Python blocks in order, and each notebook. With --save, notebooks keep their outputs."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).resolve().parent.parent


def run_examples(path: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        if path.suffix == ".ipynb":
            notebook = nbformat.read(path, as_version=4)
            nbclient.execute(notebook, cwd=directory, record_timing=False, timeout=600)
            if "--save" in sys.argv:
                nbformat.write(notebook, path)
        elif code := "\n".join(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)):
            environment = os.environ | {"MPLBACKEND": "agg"}
            subprocess.run(
                [sys.executable, "-c", code], cwd=directory, env=environment, stdout=subprocess.DEVNULL, check=True
            )
    print("ran", path.relative_to(ROOT), flush=True)


if __name__ == "__main__":
    paths = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("notebooks/*.ipynb"))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_examples, paths))
