"""The rules of the ops that make up a neural network's layers."""
