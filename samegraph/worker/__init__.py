"""The code that runs beside a framework, in a worker process. It needs only NumPy."""
