"""What traces hold: the store, its index and schema, and a file for each kind of column."""
