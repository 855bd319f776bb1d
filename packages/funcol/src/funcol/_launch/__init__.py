"""Starting ranks: as processes, as threads, or as one rank with no job."""
