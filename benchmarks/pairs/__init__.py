"""Work beside its reference. Each function builds a `Pair`, and checks what both halves give."""
