"""An index of the studies in a storage, by their names and by their kernels.

To list the studies, Optuna copies every one of them. So we list them once, and then read only the new ones.
"""

from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

from optuna.storages import BaseStorage

# What a study is about: its kernel, key, device, versions and space. It is stored as the study's attribute `about`.
About: TypeAlias = dict[str, Any]


class _StudyRef(NamedTuple):
    id: int
    name: str


class Catalogue:
    """The studies that this process has seen in one storage. Some of them may have been deleted since."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        # For each kernel's name, what its studies are about, by their ids.
        self.by_kernel: dict[str, dict[int, About]] = defaultdict(dict)
        # Ids only rise, so every study that we have not read comes after this one.
        self._newest: _StudyRef | None = None

    def catch_up(self, storage: BaseStorage, up_to: int = -1) -> None:
        """Read the studies that are new. Reading stops at the first missing id, but not before the id `up_to`."""
        # If the newest study is gone, the storage may be another one by now.
        if self._newest is None or not _still_exists(storage, self._newest):
            self._read_all(storage)
            return

        study_id = self._newest.id + 1
        while self._read_one(storage, study_id) or study_id < up_to:
            study_id += 1

    def _read_all(self, storage: BaseStorage) -> None:
        self.names.clear()
        self.by_kernel.clear()
        self._newest = None
        for study in storage.get_all_studies():
            self._add(_StudyRef(study._study_id, study.study_name), study.user_attrs)

    def _read_one(self, storage: BaseStorage, study_id: int) -> bool:
        """Return whether the storage has a study with this id."""
        try:
            study = _StudyRef(study_id, storage.get_study_name_from_id(study_id))
            self._add(study, storage.get_study_user_attrs(study_id))
        except KeyError:
            return False
        return True

    def _add(self, study: _StudyRef, attributes: dict[str, Any]) -> None:
        self._newest = study
        self.names.add(study.name)
        if "about" in attributes:  # The storage may also hold studies that are not ours.
            about = attributes["about"]
            self.by_kernel[about["op"]][study.id] = about


def _still_exists(storage: BaseStorage, study: _StudyRef) -> bool:
    try:
        return storage.get_study_name_from_id(study.id) == study.name
    except KeyError:
        return False
