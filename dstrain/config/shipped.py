"""Find the folders that sit beside the package in a checkout, and inside it in a wheel."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    """Return the folder `name` inside the package if it exists there, and else the one beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
