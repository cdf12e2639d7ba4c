"""What each study of a storage is about. Optuna copies every study to list them, so they are listed only once."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, TypeAlias

from optuna.storages import BaseStorage

# A study's kernel, key, device, versions and space.
About: TypeAlias = dict[str, Any]


class Catalogue:
    def __init__(self) -> None:
        self.names: set[str] = set()
        # For each kernel's name, its studies by their ids. Some may have been deleted since.
        self.by_kernel: dict[str, dict[int, About]] = defaultdict(dict)
        # The id and the name of the newest study that was read. Ids rise.
        self._newest: tuple[int, str] | None = None

    def catch_up(self, storage: BaseStorage, up_to: int = -1) -> None:
        """Read the studies that are new. `up_to` is an id that exists, so that a gap before it is not the end."""
        if self._newest is None or not self._is_still_there(storage, *self._newest):
            self.names.clear()
            self.by_kernel.clear()
            self._newest = None
            for study in storage.get_all_studies():
                self._add(study._study_id, study.study_name, study.user_attrs)
            return
        study_id = self._newest[0] + 1
        while self._read(storage, study_id) or study_id < up_to:
            study_id += 1

    @staticmethod
    def _is_still_there(storage: BaseStorage, study_id: int, name: str) -> bool:
        with suppress(KeyError):
            return storage.get_study_name_from_id(study_id) == name
        return False

    def _read(self, storage: BaseStorage, study_id: int) -> bool:
        try:
            self._add(study_id, storage.get_study_name_from_id(study_id), storage.get_study_user_attrs(study_id))
        except KeyError:
            return False
        return True

    def _add(self, study_id: int, name: str, attributes: dict[str, Any]) -> None:
        self._newest = study_id, name
        self.names.add(name)
        if "about" in attributes:
            self.by_kernel[attributes["about"]["op"]][study_id] = attributes["about"]
