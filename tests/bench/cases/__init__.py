"""One module for each case. Its `run(options)` yields figures, and its docstring gives the method."""
