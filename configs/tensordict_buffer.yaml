# A buffer like kinds.TensorDictBuffer's: nested rows in memory-mapped files, for draws and epochs.
# The first write sets the fields.
name: tensordict_buffer
capacity: 1_000_000
storage: {kind: disk, directory: ~/.cache/raybuffer}
