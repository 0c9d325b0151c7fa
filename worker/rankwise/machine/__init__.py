"""What can be learnt about the machine without a framework: GPUs, network and limits."""
