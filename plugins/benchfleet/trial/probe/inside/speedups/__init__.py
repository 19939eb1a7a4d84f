"""Speed-ups that the probe applies to an unchanged PyTorch script, one module each."""

BEFORE_THE_LOOP = "# Before the training loop:"
