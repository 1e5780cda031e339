"""Teaches PyInstaller to freeze asyncinfer. It finds this through the package's entry point."""

import os


def hook_dirs() -> list[str]:
    return [os.path.dirname(__file__)]
