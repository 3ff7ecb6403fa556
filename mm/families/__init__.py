"""One folder for each family: its predictor, encoders, objective, defaults and outside names."""
