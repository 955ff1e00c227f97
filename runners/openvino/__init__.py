"""Runs programs in OpenVINO."""
