"""The data, training and evaluation of each type of network. These modules never print."""
