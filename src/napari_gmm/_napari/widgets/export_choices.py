"""The choice of the output layers to export, with the size of each."""

from magicgui.widgets import CheckBox

from napari_gmm._napari.layers.styles import is_objects_role
from napari_gmm._napari.widgets.formatting import format_byte_count
from napari_gmm._napari.widgets.layout import create_column, create_status_label


class ExportChoices:
    """A checkbox for each exportable layer. Labels and objects are checked at first."""

    def __init__(self) -> None:
        self.checkboxes: dict[str, CheckBox] = {}
        self.total = create_status_label()
        self._checkbox_column = create_column([], labels=False)
        self.container = create_column([self._checkbox_column, self.total], labels=False)
        self._byte_counts: dict[str, int] = {}
        self.show_sizes({})

    @property
    def selected_roles(self) -> list[str]:
        return [role for role in self._byte_counts if self.checkboxes[role].value]

    def show_sizes(self, byte_counts: dict[str, int]) -> None:
        """List the roles of `byte_counts`. A role that returns keeps its earlier state."""
        for role, byte_count in byte_counts.items():
            if role not in self.checkboxes:
                # The file that the user names is that of the labels, so they are always written.
                is_labels = role == "labels"
                checkbox = CheckBox(value=is_labels or is_objects_role(role), enabled=not is_labels)
                checkbox.changed.connect(self._show_total)
                self.checkboxes[role] = checkbox
                self._checkbox_column.append(checkbox)
            self.checkboxes[role].text = f"{role} ({format_byte_count(byte_count)})"
        self._byte_counts = byte_counts
        for role, checkbox in self.checkboxes.items():
            checkbox.visible = role in byte_counts
        self._show_total()

    def _show_total(self) -> None:
        byte_count = sum(self._byte_counts[role] for role in self.selected_roles)
        self.total.value = f"{format_byte_count(byte_count)} to export, before compression."
        self.total.visible = bool(self._byte_counts)
