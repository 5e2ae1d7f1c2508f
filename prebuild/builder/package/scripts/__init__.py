"""These scripts run in other processes, and import nothing of ours."""
