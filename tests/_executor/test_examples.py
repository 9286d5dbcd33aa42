import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["tiled_matmul", "tiled_cholesky"])
@pytest.mark.slow
def test_it_is_right_on_four_times_the_budget(name):
    done = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py", "--memory", "2M"], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.startswith("8 MiB in 2 MiB"), done.stdout + done.stderr
