"""The reconciler as a black box, beside real engines. The kernel judges every result."""
