"""Where rows are kept: in host memory, on a disk or on a GPU."""
