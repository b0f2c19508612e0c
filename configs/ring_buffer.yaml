# A buffer like kinds.RingBuffer's: the newest rows, drawn uniformly. The first write sets the fields.
name: ring_buffer
capacity: 100_000
