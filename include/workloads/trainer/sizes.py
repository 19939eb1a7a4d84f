"""Widths of the models that are written out in both PyTorch and Keras."""

LSTM_EMBEDDING = 128
LSTM_UNITS = 64
NCF_FACTORS = 64
NCF_LAYERS = (256, 256, 128, 64)
