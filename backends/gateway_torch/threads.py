"""What torch keeps for each thread. Each model has a thread of its own."""

import torch


def prepare_thread(threads: int, device: torch.device) -> None:
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    use_device(device)


def use_device(device: torch.device) -> None:
    """Triton launches on the thread's GPU, whichever one its tensors are on."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
