"""The running process: its work queue, the sources' tasks and the HTTP server."""
