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
    """`check=True` found code that can make a result differ from the sequential program's.

    Attributes:
        kind: The finding, such as `"undeclared write"`.
        task: The task's name.
        argument: A parameter, or a path to the data such as `self.grid[0]`.
        site: The file and line of the call.
    """

    kind: str
    task: str
    argument: str
    site: str


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, or can't be saved or loaded by this program."""
