"""Copy a model's folder with hard links, which take no disk space."""

import os
import shutil
from pathlib import Path


def copy_with_links(source: Path, target: Path) -> None:
    """Copy a folder, and follow its symbolic links. Files on another disk are really copied."""
    shutil.copytree(source, target, copy_function=_link_or_copy, dirs_exist_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copyfile(source, target)
