"""Which target a trainer compiles for."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace

from onward.errors import OnwardError, OnwardWarning
from onward.frontend.compiler import Compiled
from onward.passes import Target
from onward.runtime import Device
from onward.runtime.cores import allowed_cores
from onward.runtime.native import NativeUnavailable, find_machine, load_library
from onward.training.bfloat16 import find_fault, uses_bfloat16

TARGETS = ("auto", "portable", "native")


class TargetChoice:
    """`auto` is the native target for as long as that works, and the portable one from then on."""

    def __init__(
        self, name: str | None, device: Device, threads: int, *, graph: bool, is_bf16: bool = False
    ) -> None:
        self._name = _checked(name)
        self._portable = self.target = Target(device.kind)
        applies = device.kind == "cpu" and graph
        if self._name == "native" and not applies:
            raise OnwardError(
                "The native target compiles whole steps for the CPU. "
                "Use it with --device cpu and without --no-graph, or use --target portable."
            )
        if self._name != "portable" and applies:
            try:
                machine = find_machine(threads or len(allowed_cores()))
                load_library()
                real = is_bf16 and uses_bfloat16(machine)
                self.target = Target(native=replace(machine, bfloat16=real))
            except NativeUnavailable as error:
                self._give_up(error)

    @property
    def name(self) -> str:
        return "native" if self.target.native else "portable"

    def compile(self, compile_for: Callable[[Target], Compiled]) -> Compiled:
        try:
            compiled = compile_for(self.target)
            return compiled if self._keeps_bfloat16(compiled) else compile_for(self.target)
        except NativeUnavailable as error:
            self._give_up(error)
        return compile_for(self.target)

    def _keeps_bfloat16(self, compiled: Compiled) -> bool:
        machine = self.target.native
        if machine and machine.bfloat16 and (fault := find_fault(compiled.segments, machine)):
            self.target = Target(native=replace(machine, bfloat16=False))
            warnings.warn(
                f"The processor's bfloat16 arithmetic is not used: {fault}.", OnwardWarning, stacklevel=5
            )
            return False
        return True

    def _give_up(self, reason: NativeUnavailable) -> None:
        if self._name == "native":
            raise OnwardError(
                f"The native target cannot be used: {reason}. To go without, use --target portable."
            ) from None
        self.target = self._portable
        warnings.warn(f"Training on the slower portable target: {reason}.", OnwardWarning, stacklevel=4)


def _checked(name: str | None) -> str:
    source = "" if name is not None else " (from the variable ONWARD_TARGET)"
    given = name if name is not None else os.environ.get("ONWARD_TARGET") or "auto"
    if (found := str(given).strip().lower()) not in TARGETS:
        raise OnwardError(f"There is no target {given!r}{source}. Use 'auto', 'portable' or 'native'.")
    return found
