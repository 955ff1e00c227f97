"""The parent process: plans a run and directs its workers. It imports no framework."""
