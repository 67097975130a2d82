"""The Python values that a training step can read. A CUDA graph would keep them as they were when it was captured."""

import inspect
import random
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlprompt.classes import Classes
from vlprompt.data.base import DatasetBase
from vlprompt.model.backbone import Backbone
from vlprompt.model.tokens import Text
from vlprompt.train.batches import Batches
from vlprompt.train.trainer import Trainer
from vlprompt.world import World

STEP_HOOKS = ("step", "forward", "backward", "update")
PLAIN = (type(None), bool, int, float, str, bytes)
FIXED = (Backbone, Batches, Classes, DatasetBase, Text, World, ModuleType, type, FunctionType)


class HostState:
    """
    A record of the attributes of a trainer and its module, and of the class attributes, globals and closures that
    their code names. Two records are equal if none of those changed, and no tensor on the device was replaced.

    tensors: those on the device.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.tensors: list[Tensor] = []
        self._marks: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}  # holds each object, so that no other can take its id
        classes = (*type(trainer).__mro__, *type(trainer.model).__mro__)
        self._packages = {cls.__module__.partition(".")[0] for cls in classes} - {"builtins", "torch", "vlprompt"}
        attributes = dict(vars(trainer))
        if all(getattr(type(trainer), hook) is getattr(Trainer, hook) for hook in STEP_HOOKS):
            del attributes["state"]  # the default step never reads it
        self._add([type(trainer), attributes])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostState) and self._marks == other._marks

    def _add(self, value: Any) -> None:
        if type(value) in PLAIN:
            self._marks.append(value)
        elif id(value) in self._seen:
            self._marks.append(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = (len(self._seen), value)
            parts = self._parts(value)
            self._marks.append(len(parts))
            for part in parts:
                self._add(part)

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, Tensor):
            if value.is_cpu:
                return [id(value), value._version]
            self.tensors.append(value)
            return [id(value), value.data_ptr(), value.requires_grad]
        if isinstance(value, dict | Mapping):
            rate = "lr" if "params" in value else None  # the graph is given that at each step
            return [part for key, item in value.items() if key != rate for part in (key, item)]
        if isinstance(value, list | tuple | set | frozenset):
            return list(value)
        if isinstance(value, type) and self._is_of_the_method(value):
            return [*value.__bases__, *(item for name, item in vars(value).items() if name != "__slotnames__")]
        if isinstance(value, FunctionType) and self._is_of_the_method(value):
            named = inspect.getclosurevars(value)
            return [named.nonlocals, named.globals, value.__defaults__]
        if isinstance(value, FIXED):
            return [id(value)]
        try:  # what pickle would keep of it
            return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)[1:]]
        except Exception:  # each kind of object refuses in its own way
            if isinstance(value, Iterator):
                self._marks.append(object())  # nothing tells how far it has gone, so no other record is equal
            return [id(value)]

    def _is_of_the_method(self, code: type | FunctionType) -> bool:
        module = code.__module__ or ""
        return module.startswith("vlprompt.trainers.") or module.partition(".")[0] in self._packages


def host_generators() -> tuple[object, ...]:
    """Changes with any draw from Python's, NumPy's or torch's global generator on the host."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position, torch.get_rng_state().numpy().tobytes()
