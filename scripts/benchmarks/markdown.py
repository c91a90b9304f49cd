"""Tables that are printed a row at a time, ready for the docs."""

import torch


def print_machine(device: str) -> None:
    machine = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} cores"
    print(f"{machine}, torch {torch.__version__}")


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
