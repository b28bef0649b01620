"""From a batch to a new batch. Torch is imported only when a transform needs it."""
