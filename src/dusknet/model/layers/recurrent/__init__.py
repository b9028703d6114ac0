"""The layers that carry a state from one time step to the next."""
