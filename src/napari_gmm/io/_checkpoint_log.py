"""The checkpoints of the blocks that a save has written, persisted so that it can resume."""

from collections import UserDict
from pathlib import Path


class CheckpointLog(UserDict[int, str]):
    """Maps block indices to checkpoints, and appends one line to a file for each assignment.

    If the process is killed during a write, the truncated checkpoint fails validation.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
        for line in lines:
            block_index, separator, checkpoint = line.partition("\t")
            if separator and block_index.isdecimal():
                self.data[int(block_index)] = checkpoint

    def __setitem__(self, block_index: int, checkpoint: str) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{block_index}\t{checkpoint}")
        self.data[block_index] = checkpoint
