"""Hand the process to stock PyTorch or to Faltung."""

import inspect
import threading
from typing import Literal

from faltung.calls import state
from faltung.hooks import switch
from faltung.policy import Policy

Side = Literal["stock", "faltung"]
STOCK: Side = "stock"
FALTUNG: Side = "faltung"


class Callers:
    """The Python threads that run Faltung's operators. Autograd's own are idle between steps."""

    def __init__(self) -> None:
        self._threads: set[threading.Thread] = set()

    def note(self) -> None:
        frame = inspect.currentframe()
        while frame and frame.f_back:
            frame = frame.f_back
        is_started_by_python = frame is not None and frame.f_code.co_filename == threading.__file__
        if len(self._threads) < 2 and (is_started_by_python or _is_main_thread()):
            self._threads.add(threading.current_thread())

    @property
    def include_others(self) -> bool:
        return bool(self._threads - {threading.current_thread()})


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Sides:
    def __init__(self, policy: Policy, callers: Callers) -> None:
        self.policy, self._callers = policy, callers
        self._side: Side | None = None
        self.kept_overrides = False  # in one of stock's turns

    def take(self, side: Side) -> None:
        if side == self._side and state.enabled_policy() == (self.policy if side == FALTUNG else None):
            return
        self._side = side
        if side == FALTUNG:
            switch.enable(**vars(self.policy))
        elif self._callers.include_others:  # removing an override raises in a thread that is inside it
            switch.disable()
            self.kept_overrides = True
        else:
            switch.remove_overrides()
