"""Watching a running job for hangs.

A thread in each rank (`in_ranks`) reports to one watcher process on its node (`node`). The watcher
on rank 0's node hears from the others (`link`), and judges for the whole job (`judge`).
"""
