"""The public `Task` interface, and a module with a function `create_task` for each built-in task."""
