"""The functions that `import uqkernels` offers, which tie a model to scoring, captions and views."""
