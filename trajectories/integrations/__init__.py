"""Each module here joins one other library, needs an extra, and is imported only when asked for."""
