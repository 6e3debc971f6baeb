"""See which kernels served a call."""

from faltung.calls import replay
from faltung.launch.kernel import Launch


def served_kernels(monkeypatch, verification, is_wanted):
    """Collects the wanted kernels' names, but not in trials. Nothing is replayed, which would hide them."""
    names, call, judge = [], Launch.__call__, verification.judge

    def record(launch, *values):
        if is_wanted(kernel := launch._kernel.fn):
            names.append(kernel.__name__)
        call(launch, *values)

    def judge_unrecorded(*trial):
        count, verdict = len(names), judge(*trial)
        del names[count:]
        return verdict

    monkeypatch.setattr(Launch, "__call__", record)
    monkeypatch.setattr(verification, "judge", judge_unrecorded)
    monkeypatch.setattr(replay.replayer, "takes", lambda call: False)
    return names
