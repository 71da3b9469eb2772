"""Files, numbers and tables as people save them. Nothing here knows a task."""
