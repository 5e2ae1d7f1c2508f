"""These scripts run in the training environment's Python."""
