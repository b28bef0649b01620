"""The way out: selectors give starts, plans give rows, and the reader fills the outputs."""
