"""What operators see: tables, JSON, metrics and logs."""
