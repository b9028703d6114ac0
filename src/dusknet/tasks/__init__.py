"""One module for each type of network: its data, training and evaluation. Nothing prints."""
