"""One module for each group of measurements. Each has a function `measure(job)`."""
