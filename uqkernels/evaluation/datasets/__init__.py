"""Reading data sets, and labelling answers as right or wrong."""
