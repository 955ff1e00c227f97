"""The networks. Each factory takes the shape of one sample and the number of classes."""
