"""`hang` and `watch`: which ranks a hung job waits for, and why."""
