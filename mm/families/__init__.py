"""One module for each family: its predictor, parts, defaults and outside key names."""
