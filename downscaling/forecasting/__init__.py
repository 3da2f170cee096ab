"""From a trained model and inputs to an ensemble."""
