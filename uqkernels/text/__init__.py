"""Text as a model writes it: which characters each token stands for, and the words and values in it."""
