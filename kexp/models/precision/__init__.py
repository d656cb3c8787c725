"""Lower precision for a model's linear layers, under the accuracy gate."""
