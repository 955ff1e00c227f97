"""Inference on LiteRT, with its XNNPACK delegate."""
