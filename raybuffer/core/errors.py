"""Every error that raybuffer raises."""


class Error(Exception):
    """The base of every raybuffer error."""


class ConfigError(Error, ValueError):
    """A description or an argument that cannot work."""


class SchemaError(Error, ValueError):
    """Rows, ids or priorities that the buffer cannot take. Nothing was changed."""


class NotReady(Error, TimeoutError):
    """A call that would have to wait, or has waited out its timeout. It took nothing."""


class PlacementError(Error):
    """The cluster or the machine lacks what the buffer needs."""


class CheckpointError(Error):
    """A checkpoint that cannot be written or read."""


class DataLost(Error):
    """A shard lost rows. Each handle raises this once for each loss, and then carries on."""


class Missing(Error, KeyError):
    """An id or a field that the buffer does not hold."""

    __str__ = Exception.__str__  # KeyError would quote the sentence


class EmptySlot(Error, IndexError):
    """A slot that no row has filled."""


class StorageFull(PlacementError, OSError):
    """The disk or the memory cannot hold the rows. Nothing was stored."""


class Closed(Error, RuntimeError):
    """A call on a writer that was closed, or on a service that was shut down."""
