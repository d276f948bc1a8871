import subprocess
import sys
from pathlib import Path


def test_unknown_recipe_lists_the_known():
    command = [sys.executable, "-m", "tools.export", "visoin", "source", "out.onnx"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 2
    assert "'visoin'" in done.stderr
    assert "vision" in done.stderr
