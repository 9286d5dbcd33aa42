"""Starting jobs and keeping them: `run`, `batch` and the supervisor."""
