"""File dialogs."""

from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QWidget

JSON_FILE_FILTER = "JSON (*.json)"


def get_open_path(parent: QWidget, title: str, file_filter: str) -> Path | None:
    """Prompt for an existing file. Return None if the dialog is cancelled."""
    file_name, _ = QFileDialog.getOpenFileName(parent, title, "", file_filter)
    return Path(file_name) if file_name else None


def get_save_path(parent: QWidget, title: str, default_name: str, file_filter: str) -> Path | None:
    """Prompt for an output file, with overwrite confirmation. Return None if cancelled."""
    default_name = default_name.replace("/", "_")
    file_name, _ = QFileDialog.getSaveFileName(parent, title, default_name, file_filter)
    return Path(file_name) if file_name else None
