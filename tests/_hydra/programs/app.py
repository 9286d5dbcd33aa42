import dataclasses
import os
import signal
import time
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig

os.environ["SET_AT_IMPORT"] = str(os.getpid())


@dataclasses.dataclass
class Score:
    value: int


class Picky(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} and {other}")


@hydra.main(version_base=None)
def main(config):
    assert os.environ["SET_AT_IMPORT"] == str(os.getpid())
    folder = Path(HydraConfig.get().runtime.output_dir)
    is_first = not (folder / "began").exists()
    (folder / "began").touch()
    match config.x:
        case "raise":
            raise ValueError("bad x")
        case "picky":
            raise Picky(1, 2)
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "flaky" if is_first:
            raise OSError
        case "sleep":
            time.sleep(600)
    return Score(config.x * 2)


if __name__ == "__main__":
    main()
