"""The sizes of the models that are written out in both PyTorch and Keras."""

LSTM_EMBEDDING = 128
LSTM_UNITS = 64
NCF_FACTORS = 64
NCF_LAYERS = (256, 256, 128, 64)
GNMT_DROPOUT = 0.2
GNMT_LABEL_SMOOTHING = 0.1
XL_HEADS = 8
XL_DROPOUT = 0.1
XL_CUTOFF_SHARES = (0.075, 0.15, 0.75)  # about 20, 40 and 200 thousand of WikiText-103's words


def gnmt_width(small: bool) -> int:
    """The width of GNMT's embedding and of its LSTMs."""
    return 32 if small else 1024


def xl_width_and_depth(small: bool) -> tuple[int, int]:
    """Transformer-XL's width, and its number of layers."""
    return (32, 2) if small else (512, 16)


def xl_cutoffs(vocabulary: int) -> list[int]:
    """The first word of each cluster of Transformer-XL's adaptive softmax."""
    return sorted({max(1, int(share * vocabulary)) for share in XL_CUTOFF_SHARES})
