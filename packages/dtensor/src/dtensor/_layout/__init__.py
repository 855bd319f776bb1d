"""Which rank holds which element. Only `launch.py` communicates, to start a job."""
