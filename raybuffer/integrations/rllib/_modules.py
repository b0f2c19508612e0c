"""Which buffer is which module's, in memory and in a checkpoint."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ray.rllib.core.rl_module import validate_module_id

import raybuffer as rb
from raybuffer.core.checkpoint.manifest import read_manifest
from raybuffer.core.checks import instance, shown
from raybuffer.integrations.rllib._episodes import SINGLE, Module
from raybuffer.integrations.rllib._module import ModuleBuffer

_LIST = "modules.json"  # a folder alone could be left over from an earlier checkpoint there


class Modules:
    """The buffers in `held`: one for each module, or a single agent's under `SINGLE`.

    Until it is known which of those it will be, the one under `SINGLE` goes to whoever is first.
    `make` gives a further module its buffer, and is None if the buffers were given.
    """

    def __init__(
        self, held: dict[Module, ModuleBuffer], make: Callable[[int], ModuleBuffer] | None
    ) -> None:
        for module in held.keys() - {SINGLE}:
            _check_id(module)
        self.held, self._make = held, make
        self._is_undecided = SINGLE in held

    def require(self, modules: Iterable[Module]) -> None:
        """Sees that each has a buffer, or else changes nothing."""
        modules = list(modules)
        new = [module for module in modules if module not in self.held]
        is_spare = self._is_undecided and SINGLE not in modules
        if new and (SINGLE in new or (SINGLE in self.held and not is_spare)):
            raise rb.ConfigError(
                "One EpisodeReplayBuffer cannot hold both single-agent and multi-agent episodes. "
                "Nothing was stored."
            )
        for module in new:
            _check_id(module)
        if self._make is None and len(new) > is_spare:
            raise rb.ConfigError(
                f"Each module needs a buffer of its own, but module {shown(new[-1])} was given "
                f"none. Give buffer as a dict with an entry for each module, or leave it out."
            )
        if new and is_spare:
            self.held[new.pop(0)] = self.held.pop(SINGLE)
        self._is_undecided &= not modules
        for module in new:
            assert self._make is not None
            self.held[module] = self._make(len(self.held))

    def chosen(self, module: Module) -> list[ModuleBuffer]:
        """A module's buffer if it has one yet, or with None every buffer."""
        if module is None or SINGLE in self.held:
            return list(self.held.values())
        return [self.held[module]] if module in self.held else []

    def save(self, path: str) -> None:
        for module, each in self.held.items():
            each.save(_folder(path, module))
        if SINGLE in self.held:
            Path(path, _LIST).unlink(missing_ok=True)
        else:
            draft = Path(path, f"{_LIST}.new")
            draft.write_text(json.dumps(list(self.held)))
            draft.replace(Path(path, _LIST))

    def restore(self, path: str) -> None:
        folders = _saved_folders(path)
        for folder in folders.values():
            read_manifest(folder)  # so that a missing one is found before any rows are replaced
        self._go_back(folders, ModuleBuffer.restore)

    def set_state(self, states: dict[Module, Any]) -> None:
        for state in states.values():
            instance('state["rows"]', state.get("rows"), rb.Buffer)
        self._go_back(states, ModuleBuffer.set_state)

    def _go_back(self, saved: dict[Module, Any], load: Callable[[ModuleBuffer, Any], None]) -> None:
        self.require(saved)
        for module, each in self.held.items():
            if module in saved:
                load(each, saved[module])
            else:
                each.forget()


def _saved_folders(path: str) -> dict[Module, str]:
    """Where each buffer of a checkpoint is."""
    if not (file := Path(path, _LIST)).exists():
        return {SINGLE: path}
    try:
        modules = json.loads(file.read_bytes())
        if not isinstance(modules, list):
            raise ValueError("it is not a list")
        return {_check_id(module): _folder(path, module) for module in modules}
    except (OSError, ValueError) as error:
        raise rb.CheckpointError(f"{file} is damaged: {str(error).rstrip('.')}.") from None


def _folder(path: str, module: Module) -> str:
    return path if module is SINGLE else os.path.join(path, module)


def _check_id(module: Module) -> Module:
    """A module's id names a folder, as in RLlib's own checkpoints."""
    try:
        validate_module_id(module, error=True)  # type: ignore[arg-type]
    except ValueError as error:
        raise rb.ConfigError(str(error)) from None
    return module
