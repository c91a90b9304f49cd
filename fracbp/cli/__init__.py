"""The commands. They import torch only after the configuration has been validated."""
