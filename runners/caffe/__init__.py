"""Runs programs in Caffe."""
