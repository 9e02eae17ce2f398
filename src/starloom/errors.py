"""The exceptions that Starloom adds."""


class AccessError(ValueError):
    """Data can't be used in the way that its access mode says."""


class DependencyError(RuntimeError):
    """A task did not run, because a task that it needs failed or was cancelled."""


class DeadlockError(RuntimeError):
    """A wait could never end."""


class TimedDeadlockError(DeadlockError, TimeoutError):
    """A wait could end only by its timeout, so that is raised early."""


class DeviceError(RuntimeError):
    """An accelerator's driver reported a failure after the work was launched."""


class DataLostError(DependencyError):
    """The only valid copy of some data was on a device, and can't be had."""


class CheckError(RuntimeError):
    """`check=True` found code that can make a result differ from the sequential program's."""

    kind: str  # such as "undeclared write"
    task: str
    argument: str  # a parameter, or the variable and attributes that lead to the data
    site: str  # the file and line of the call


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, or can't be saved or loaded by this program."""
