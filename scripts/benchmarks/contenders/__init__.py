"""What `scripts.benchmarks.training` times. Each contender is a module with `measure(task, device)`.

fracbp's task is a `Workload`. A peer's task is a `Problem`, and a peer does not import fracbp.
"""
