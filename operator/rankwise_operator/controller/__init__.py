"""The I/O around the decisions: watches, the work queue and the API server."""
