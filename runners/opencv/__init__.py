"""Inference on the DNN module of OpenCV."""
